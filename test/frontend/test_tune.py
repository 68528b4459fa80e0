"""`tune=` and `schedule=`."""

import json

import pytest
import torch
from torch import nn

import aicomp
from aicomp import tuning


def mlp():
    return nn.Sequential(nn.Linear(96, 200), nn.GELU(), nn.Linear(200, 48))


def test_winner_is_right_cached_and_replayed(same, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "_time_ratio", lambda *_: 0.5)  # Every candidate wins, whatever the clock says.
    monkeypatch.setattr(tuning, "_helpful", lambda changes, *_: changes)
    model, x = mlp(), torch.randn(70, 96)
    tuned = aicomp.compile(model, tune=3, fallback=False)
    same(tuned(x), model(x))
    report = aicomp.explain(tuned)
    assert report.schedule

    monkeypatch.setattr(tuning, "tune", lambda *_: pytest.fail("it searched again"))
    (path := tmp_path / "a schedule.json").write_text(json.dumps(report.schedule), encoding="utf-8-sig")
    for options in ({"tune": 3}, {"schedule": path}, {"schedule": report.schedule}):
        fast = aicomp.compile(model, fallback=False, **options)
        same(fast(x), model(x))
        assert aicomp.explain(fast).kernels == report.kernels


def test_parts_after_a_fallback_are_tuned_without_drawing_random_numbers(same):
    model, x, results = nn.Sequential(mlp(), nn.Dropout(0.5), nn.Linear(48, 8)), torch.randn(70, 96), []
    for candidate in (aicomp.compile(model, tune=0.2), model):
        torch.manual_seed(0)
        results.append(candidate(x))
    same(*results)


def test_bad_input_raises_as_usual():
    with pytest.raises(IndexError):
        aicomp.compile(nn.Embedding(5, 4), tune=0.1)(torch.tensor([1, 5]))
