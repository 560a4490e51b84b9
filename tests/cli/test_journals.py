"""`extract --python` keeps a journal by default, and the same command resumes from it."""

import pytest

import jax_extract as jx
from benchmarks.targets import gaussian
from jax_extract.cli import conclusion
from support import cli, cli_json, contents, numpy_box

TRUTH, OTHER = gaussian(2, 1, 0), gaussian(2, 1, 1)


class Service:
    """Counts its queries, and raises `error` once it has answered `allowed` of them."""

    def __init__(self, out):
        self.out, self.model = out, TRUTH
        self.answered, self.allowed, self.error = 0, None, KeyboardInterrupt

    def __call__(self, X):
        if self.allowed is not None and self.answered >= self.allowed:
            raise self.error
        self.answered += len(X)
        return numpy_box(self.model)(X)

    def command(self, *options):
        box = ("--python", "box:ask", "--width", self.model.width, "--max-length", 8)
        return "extract", *box, "--out", self.out, *options

    def interrupted(self, *options):
        """Runs until about 200 more queries are answered, and returns how many that was."""
        before = self.answered
        self.allowed = before + 200
        assert cli(*self.command(*options)).exit_code in (2, 130)
        self.allowed = None
        return self.answered - before

    def replayed(self, *options):
        """Runs to a right model, and returns how many answers came from a journal."""
        found = cli_json(*self.command(*options))
        assert jx.compare(jx.load(self.out).model, self.model) < 1e-2
        return found["diagnostics"].get("replayed_queries", 0)

    def journals(self):
        return {name: data for name, data in contents(self.out).items() if "answers" in name}


@pytest.fixture
def service(tmp_path, monkeypatch):
    service = Service(tmp_path / "R")
    monkeypatch.setattr("jax_extract.cli.function.load", lambda name: service)
    return service


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError("the service is down")])
def test_an_interrupted_run_loses_no_answer(error, service):
    service.error = error
    answered = service.interrupted()
    assert service.replayed() == answered


def test_a_service_that_is_still_down_costs_no_journal(service):
    service.error = ValueError("the service is down")
    answered = service.interrupted()
    service.allowed = 0
    assert "is down" in cli(*service.command()).stderr
    service.allowed = None
    assert service.replayed() == answered


@pytest.mark.parametrize("force", [(), ("--force",)])
def test_a_spent_budget_goes_on_once_it_is_raised(force, service):
    assert cli_json(*service.command("--max-queries", 300), status=1)["status"] == "budget_spent"
    answered = service.answered
    assert service.replayed(*force) == answered > 0


def test_any_failure_under_a_budget_goes_on(service, ends_as):
    ends_as("unconfirmed")
    cli_json(*service.command("--max-queries", 100_000), status=3)
    assert service.replayed() > 200


def test_after_a_verdict_the_answers_are_used_again_only_on_request(service, ends_as):
    ends_as("unconfirmed")
    journal = service.out / cli_json(*service.command(), status=3)["source"]["journal"]
    assert "--force" in cli(*service.command()).stderr
    assert service.replayed("--force") == 0
    assert service.replayed("--force", "--journal", journal) > 200


def test_force_asks_afresh_after_a_finished_run_and_resumes_itself(service):
    service.replayed()
    first = service.journals()
    assert "--force" in cli(*service.command()).stderr
    answered = service.interrupted("--force")
    assert answered >= 200
    assert service.replayed("--force") == answered
    assert first.items() < service.journals().items()


def test_a_run_that_is_interrupted_as_it_saves_resumes(service, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(conclusion.storage, "save", interrupt)
        assert cli(*service.command()).exit_code == 130
    assert service.replayed() > 200


@pytest.mark.parametrize("other", [OTHER, gaussian(3, 1, 0)], ids=["weights", "width"])
def test_another_function_gets_another_journal_and_the_first_still_resumes(other, service):
    answered = service.interrupted()
    first = service.journals()
    service.model = other
    assert service.replayed() == 0
    assert first.items() < service.journals().items()
    service.model = TRUTH
    assert service.replayed("--force") == answered


def test_the_stopped_result_of_another_function_is_replaced_only_by_force(service):
    cli_json(*service.command("--max-queries", 300), status=1)
    before = contents(service.out)
    service.model = OTHER
    outcome = cli(*service.command())
    assert (outcome.exit_code, contents(service.out)) == (2, before)
    assert "--force" in outcome.stderr
    assert service.replayed("--force") == 0


def test_clean_answers_are_not_replayed_under_noise(service):
    service.interrupted()
    assert service.replayed("--noise", 1e-9) == 0


def test_a_damaged_journal_is_kept_and_stops_no_run(service):
    service.interrupted()
    (path,) = service.out.rglob("answers.journal")
    damaged = path.read_bytes().replace(b"black box", b"block box")
    path.write_bytes(damaged)
    assert (service.replayed(), path.read_bytes()) == (0, damaged)


def test_the_journal_can_be_turned_off(service):
    service.interrupted("--no-journal")
    assert not service.out.exists()
    service.interrupted()
    before = service.journals()
    assert (service.replayed("--no-journal"), service.journals()) == (0, before)
    assert "not both" in cli(*service.command("--no-journal", "--journal", "J")).stderr
