"""The command line, on a tiny model in a folder."""

import io
import json
import math
import subprocess
import sys

import pytest
import torch
from reference import byte_tokenizer, tiny_llama

import qsubclass
from qsubclass.cli import main, terminal

TEXT = "The quick brown fox jumps over the lazy dog, and then some more.\n" * 40
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
BRIEFLY = ["--max-new-tokens", "6", "--no-compile"]
SMALL = ["--samples", "4", "--length", "64"]


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    torch.manual_seed(0)
    tiny_llama(vocab_size=256, intermediate_size=128).bfloat16().save_pretrained(folder / "float")
    byte_tokenizer().save_pretrained(folder / "float")
    tiny_llama(vocab_size=256, intermediate_size=128).save_pretrained(folder / "chat")
    byte_tokenizer(chat_template=TEMPLATE).save_pretrained(folder / "chat")
    (folder / "text.txt").write_text(TEXT)
    text = ["--calibration", folder / "text.txt", *SMALL]
    assert (
        run("quantize", folder / "float", folder / "int4", *text, "--plot", folder / "e.png") == 0
    )
    return folder


@pytest.fixture
def result(capsys, folder, monkeypatch):
    monkeypatch.chdir(folder)

    def result(*arguments):
        capsys.readouterr()
        assert run(*arguments, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return result


def test_quantize_and_inspect(result, folder):
    summary = result("inspect", "int4")
    assert summary["format"] == "compressed-tensors"
    assert [(layer["bits"], layer["group_size"]) for layer in summary["layers"]] == [(4, 64)] * 14
    assert qsubclass.from_pretrained("int4").dtype == torch.bfloat16
    assert (folder / "e.png").read_bytes().startswith(b"\x89PNG")


def test_quantize_options_and_short_output(result, capsys, tmp_path):
    options = ["--bits", "8", "--group-size", "32", "--format", "GPTQ", "--skip", "*.mlp", "--fast"]
    command = ["quantize", "float", tmp_path, "--calibration", "text.txt", *SMALL, *options]
    assert run(*command, "--overwrite") == 0
    assert len("".join(capsys.readouterr()).splitlines()) <= 24
    layers = result(*command, "--overwrite")["layers"]
    assert [(layer["bits"], layer["tokens"]) for layer in layers] == [(8, 256)] * 8


def test_a_model_that_does_not_fit_is_streamed(result, capsys, monkeypatch, tmp_path):
    """Its float32 weights take 2.5 MB, so it can be quantized in 2 MB only by streaming."""
    monkeypatch.setattr("qsubclass.pipeline.memory._PROCESS", 0)  # to scale the budget down
    tiny_llama(16, vocab_size=256, intermediate_size=128).bfloat16().save_pretrained(
        tmp_path / "big"
    )
    byte_tokenizer().save_pretrained(tmp_path / "big")
    assert run("quantize", tmp_path / "big", tmp_path / "2MB", "--memory", "2MB") == 1
    assert "pass --calibration" in capsys.readouterr().err
    states = []
    for budget in ("2MB", "1GB"):
        text = ["--calibration", "text.txt", *SMALL, "--fast"]
        result("quantize", tmp_path / "big", tmp_path / budget, "--memory", budget, *text)
        states.append(qsubclass.from_pretrained(tmp_path / budget).state_dict())
    assert all(torch.equal(states[0][name], tensor) for name, tensor in states[1].items())


@torch.no_grad()
def test_eval_agrees_with_transformers_loss(result):
    scores = result(
        "eval", "int4", "--text", "text.txt", "--reference", "float", *SMALL, "--device", "cpu"
    )
    tokens = torch.tensor(byte_tokenizer()(TEXT)["input_ids"][:256]).view(4, 64)
    model = qsubclass.from_pretrained("int4", torch.float32)
    original = type(model).from_pretrained("float", dtype=torch.float32)
    ours, theirs = model(tokens, labels=tokens), original(tokens, labels=tokens)
    p, q = theirs.logits.double().softmax(-1), ours.logits.double().softmax(-1)
    assert scores["perplexity"] == pytest.approx(math.exp(ours.loss), rel=1e-4)
    assert scores["reference_perplexity"] == pytest.approx(math.exp(theirs.loss), rel=1e-4)
    assert scores["kl"] == pytest.approx(float((p * (p / q).log()).sum(-1).mean()), rel=0.01)


def test_convert_generates_the_same_text(result, tmp_path):
    result("convert", "int4", tmp_path / "awq", "--format", "awq")
    assert result("inspect", tmp_path / "awq")["format"] == "awq"
    first, second = (
        result("generate", model, "The", *BRIEFLY) for model in ("int4", tmp_path / "awq")
    )
    assert (first["text"], first["tokens"]) == (second["text"], 6)


def test_generate_is_greedy_unless_asked_and_a_seed_repeats(result):
    def text(*options):
        return result("generate", "int4", "The", *BRIEFLY, *options)["text"]

    model, tokenizer = qsubclass.from_pretrained("int4", torch.float32), byte_tokenizer()
    ids = torch.tensor([tokenizer("The")["input_ids"]])
    greedy = tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, 3:])
    assert text() == text("--top-k", "1") == text("--top-p", "1e-6") == greedy
    first, again, other = (text("--temperature", "1", "--seed", seed) for seed in (0, 0, 1))
    assert first == again != other


def test_chat_reads_a_pipe(result, capsys, monkeypatch):
    command = ["chat", "chat", "--system", "Be brief.", *BRIEFLY]
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo"))
    first, second = result(*command)["turns"]
    assert first["text"] == result("generate", "chat", "one", *command[2:])["text"]
    assert second["prompt"] == "two" and second["reused_tokens"] >= first["prompt_tokens"]
    terminal.write(f"{first['text']}\n{second['text']}\n")
    expected = capsys.readouterr().out
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\n"))
    assert run(*command) == 0
    out, error = capsys.readouterr()
    assert (out, error.count("tokens/s")) == (expected, 2)


def test_text_cannot_drive_the_terminal(capsys):
    terminal.write("a\x1b[2J\x9b1m\x07\x08\r\n\té")
    assert capsys.readouterr().out == "a?[2J?1m??\n\té"


@pytest.mark.parametrize("option", ["--temperature=nan", "--top-p=0", "--top-k=-1", "--seed=x"])
def test_bad_sampling_options(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("chat", "chat", option)
    assert option.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("quantize float int4", "pass --overwrite"),
        ("quantize float float --overwrite", "is the model being read"),
        ("quantize float text.txt", "is a file"),
        ("quantize float text.txt/below", "cannot write to"),
        ("quantize ./missing new", "no folder"),
        ("quantize int4 new", "already quantized"),
        ("quantize float new --group-size 0", "group_size must be"),
        ("quantize float new --bits 3 --format awq", "Formats that can"),
        ("quantize float new --calibration missing.txt", "no such file"),
        ("quantize float new --skip nothing", "matches no layer"),
        ("quantize float new --plot e.png", "exists"),
        ("quantize float new --device nonsense", "cannot use the device"),
        ("eval int4 --text text.txt --length 99999", "at most 2048"),
        ("quantize float new --memory 10MB", "this run needs about"),
        ("convert int4 new --format marlin", "marlin"),
        ("chat int4", "has no chat template"),
        ("chat chat --no-compile --cache-dtype float16", "leave out --no-compile"),
        ("generate int4 The --system Hush", "needs a model with a chat template"),
        ("inspect float", "quantiz"),
    ],
)
def test_errors_take_one_line_and_write_nothing(result, capsys, folder, arguments, message):
    before = {path: path.stat().st_size for path in folder.rglob("*")}
    capsys.readouterr()
    assert run(*arguments.split()) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error
    assert {path: path.stat().st_size for path in folder.rglob("*")} == before


def test_bad_usage_as_a_module():
    done = subprocess.run(
        [sys.executable, "-m", "qsubclass", "quantize"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "MODEL, OUT" in done.stderr


def test_import_is_silent_and_light():
    code = """
import sys, qsubclass
assert not {"transformers", "triton", "torchao"} & set(sys.modules)
import torchao  # as transformers would
qsubclass.gptq_int4()
sys.modules["transformers"] = None
try:
    qsubclass.from_pretrained(".")
except ImportError as error:
    assert 'pip install ".[transformers]"' in str(error)
else:
    raise AssertionError
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
