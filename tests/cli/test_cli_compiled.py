"""`generate` and `chat` as they run by default, compiled, against `--no-compile`."""

import io
import json

import pytest
import torch
from reference import byte_tokenizer, tiny_llama

import qsubclass
from qsubclass.cli import main
from qsubclass.generation import packages
from qsubclass.generation.chat import Decoding, complete

pytestmark = pytest.mark.compiles
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TOKENS = 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    torch.manual_seed(0)
    # Weights this large make the next token depend on the context.
    model = tiny_llama(vocab_size=256, initializer_range=0.2, eos_token_id=None)
    qsubclass.quantize_(model, qsubclass.int4_weight_only(32))
    qsubclass.save_pretrained(model, folder, tokenizer=byte_tokenizer(chat_template=TEMPLATE))
    return folder


@pytest.fixture
def both_ways(model, capsys, monkeypatch):
    """A command's results by default and with `--no-compile`. Only the first may run a package."""
    runs, usual = [], packages._open

    def counting(file):
        package = usual(file)
        return package._replace(run=lambda inputs: runs.append(file) or package.run(inputs))

    monkeypatch.setattr(packages, "_open", counting)
    monkeypatch.setattr(packages, "_loaded", {})

    def run(command, *arguments, typed):
        runs.clear()
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        options = ["--max-new-tokens", str(TOKENS), "--device", "cpu", "--json"]
        assert main([command, str(model), *arguments, *options]) == 0
        out, error = capsys.readouterr()
        assert error == "" or error.startswith("\rCompiling")
        return json.loads(out)

    def both_ways(*arguments, typed=""):
        compiled = run(*arguments, typed=typed)
        assert len(runs) >= TOKENS
        plain = run(*arguments, "--no-compile", typed=typed)
        assert not runs
        return compiled, plain

    return both_ways


def said(answer):
    return {key: answer[key] for key in ("text", "tokens", "prompt_tokens", "stop")}


def test_generate(both_ways):
    texts = set()
    for arguments in (["The fox"], ["A dog"], ["The fox", "--raw"]):
        compiled, plain = both_ways("generate", *arguments)
        assert said(compiled) == said(plain) and compiled["tokens"] == TOKENS
        texts.add(compiled["text"])
    assert len(texts) == 3


def test_a_seed_samples_the_same_text(both_ways):
    compiled, plain = both_ways("generate", "The fox", "--temperature", "0.8", "--seed", "3")
    assert said(compiled) == said(plain)


def test_chat(both_ways):
    compiled, plain = both_ways("chat", "--system", "Be brief.", typed="one\ntwo\nthree\n")
    assert list(map(said, compiled["turns"])) == list(map(said, plain["turns"]))
    first, second, third = compiled["turns"]
    assert len({first["text"], second["text"], third["text"]}) == 3
    assert second["reused_tokens"] == plain["turns"][1]["reused_tokens"] >= first["prompt_tokens"]


def test_a_draft(both_ways, model):
    compiled, plain = both_ways("generate", "The fox", "--draft", str(model))
    assert said(compiled) == said(plain)


def test_finished_turns_outlive_an_error(model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n" + "x" * 3000))
    assert main(["chat", str(model), "--no-compile", "--json", "--max-new-tokens", "2"]) == 1
    out, error = capsys.readouterr()
    assert len(json.loads(out)["turns"]) == 2 and "context is full" in error


def test_nan_is_an_error(model):
    broken = qsubclass.from_pretrained(model)
    broken.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        complete(broken, byte_tokenizer(), [1, 2], Decoding(max_new_tokens=3))
