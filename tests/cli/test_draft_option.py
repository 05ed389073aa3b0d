import published_models
import pytest
from tiny_models import write_tiny_model

from tailbite.engine.drafts.costs import Costs

ASKING = "--raw", "--prompt", "abc " * 12, "--max-new-tokens", 24, "--logit-bias", "70=100"


def test_drafts_are_on_by_default_and_leave_the_text(command, original, monkeypatch):
    monkeypatch.setattr(Costs, "of_step", lambda *_: 1.0)
    runs = [command("generate", original, *ASKING, *more) for more in (["--draft", "None"], [], ["--draft", original])]
    assert len({(status, text) for status, text, _ in runs}) == 1
    assert ["drafts accepted" in remarks for _, _, remarks in runs] == [False, True, True]


@pytest.mark.parametrize(
    ("draft", "message"), [("mtp", "no draft layer"), ("lokup", "auto, none, lookup"), ("other", "has 300 tokens")]
)
def test_a_drafter_that_cannot_serve_is_refused_before_loading(
    command, original, tmp_path, monkeypatch, draft, message
):
    monkeypatch.chdir(tmp_path)
    (write_tiny_model(tmp_path / "other", vocab_size=300) / "tokenizer.json").unlink()
    monkeypatch.setattr("tailbite.checkpoint.loading.load", None)
    status, _, remarks = command("generate", original, "--prompt", "Hi", "--draft", draft)
    assert status and message in remarks and remarks.count("\n") == 1


def test_the_experts_of_a_draft_layer_must_have_been_converted(command, tmp_path):
    folder = published_models.write("glm4_moe", tmp_path, plain=True)
    status, _, remarks = command("generate", folder, "--prompt", "Hi", "--draft", "mtp")
    assert status and "runs only from EXL3" in remarks and remarks.count("\n") == 1
