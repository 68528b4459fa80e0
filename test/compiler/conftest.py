import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_inference():
    """Schedules depend on the number of threads, so it is the same on every host."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)
