"""What the user asked to have quantised."""

from dataclasses import dataclass, field

from torch import Tensor

# For int4, that is five bits for each weight. docs/quantisation.md has the accuracy of other sizes.
DEFAULT_GROUP_SIZES = {"int8": "channel", "int4": 32}
_INT4_WORD = 8


def place_of(weight: Tensor) -> tuple[int, int]:
    """What is the same for all the tensors that stand for one weight."""
    return weight.untyped_storage()._cdata, int(weight.storage_offset())


@dataclass(frozen=True)
class Quantisation:
    weights: str
    group_size: int  # 0 for a whole channel.
    activations: str | None
    ranges: tuple[tuple[float, float], ...] = ()  # From calibration: those of the inputs that were multiplied
    calibrated: tuple[Tensor, ...] = field(default=(), repr=False, compare=False)  # by each of these weights.

    @classmethod
    def checked(cls, weights: object, group_size: object, activations: object) -> "Quantisation | None":
        if not (activations is None or (isinstance(activations, str) and activations == "int8")):
            raise ValueError(f'activations must be "int8" or None, not {activations!r}')
        weights = activations if weights is None else weights
        if weights is None:
            if group_size is not None:
                raise ValueError('group_size needs weights="int8" or weights="int4"')
            return None
        if not isinstance(weights, str) or weights not in DEFAULT_GROUP_SIZES:
            raise ValueError(f'weights must be "int8", "int4" or None, not {weights!r}')
        size = DEFAULT_GROUP_SIZES[weights] if group_size is None else group_size
        if size != "channel" and (type(size) is not int or not 0 < size < 2**31):
            raise ValueError(f'group_size must be a positive integer or "channel", not {size!r}')
        count = size if isinstance(size, int) else 0
        if weights == "int4" and count % _INT4_WORD:
            raise ValueError(f"the group_size of int4 weights must be a multiple of {_INT4_WORD}, not {count}")
        if activations and (weights, count) != ("int8", 0):
            raise ValueError('activations="int8" works only with int8 weights, with one scale for each channel')
        return cls(weights, count, activations)
