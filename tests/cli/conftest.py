import dataclasses

import pytest

import jax_extract as jx


@pytest.fixture(autouse=True)
def no_reports(monkeypatch):
    """A report takes longer to draw than most of these extractions take to run."""
    monkeypatch.setattr("jax_extract.results.report.render", lambda *arguments: "")


@pytest.fixture
def ends_as(monkeypatch):
    """Makes the next extractions end with the given statuses, whatever their check said."""
    extract = jx.extract

    def arrange(*statuses):
        waiting = list(statuses)

        def overruled(*arguments, **options):
            result = extract(*arguments, **options)
            status = jx.Status(waiting.pop(0)) if waiting else result.status
            return dataclasses.replace(result, status=status)

        monkeypatch.setattr(jx, "extract", overruled, raising=False)

    return arrange
