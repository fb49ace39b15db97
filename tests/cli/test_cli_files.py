"""No command harms its source or the user's files, and an output is whole and only its own."""

import json
import os
import shutil
from fnmatch import fnmatch

import pytest
import torch
from checkpoints import edit_tensors, random_llama, save_quietly
from reference import byte_tokenizer, tiny_llama
from safetensors.torch import load_file
from transformers import AutoTokenizer

import qsubclass
from qsubclass.cli import main
from qsubclass.storage import writing

EXTRAS = {
    "LICENSE": "terms",
    "NOTICE.txt": "notice",
    "README.md": "card",
    "tokenization_own.py": "# code",
    "1_Pooling/config.json": "{}",
    "video_preprocessor_config.json": "{}",
}
TEMPLATES = {"default": "{{ messages }}", "tools": "{{ tools }}"}


def run(command):
    return main(command.split())


def tree(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, options in (("src", {"chat_template": TEMPLATES}), ("bare", {})):
        tiny_llama(1, vocab_size=256, intermediate_size=64).save_pretrained(folder / name)
        byte_tokenizer(**options).save_pretrained(folder / name)
    write(folder / "src", EXTRAS)
    return folder


@pytest.fixture(autouse=True)
def here(sources, tmp_path, monkeypatch):
    shutil.copytree(sources, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("src src/new/..", "being read"),
        ("src src/new/.. --overwrite", "being read"),
        ("src link --overwrite", "being read"),
        ("links src --overwrite", "being read"),
        ("links links --overwrite --format gguf", "being read"),
        ("src new --work-dir link", "being read"),
        ("src new --work-dir src/LICENSE", "cannot write"),
        ("src new --plot link/logo.png --overwrite", "being read"),
        ("src bare --overwrite", "is a link"),
        ("src models--a--b/snapshots/0", "cache"),
    ],
)
def test_no_path_leads_back_to_the_source(here, capsys, arguments, message):
    write(here, {"src/logo.png": "logo", "models--a--b/snapshots/1/config.json": "{}"})
    (here / "link").symlink_to("src")
    (here / "bare/1_Pooling").symlink_to(here / "src/1_Pooling")
    shutil.copytree(here / "src", here / "links", copy_function=os.symlink)
    before = tree(here), sorted(here.rglob("*"))
    assert run(f"quantize {arguments} --round") == 1
    assert message in capsys.readouterr().err
    assert (tree(here), sorted(here.rglob("*"))) == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_in_the_output_are_replaced_and_not_followed(here, link):
    before = tree(here / "src")
    shutil.copytree(here / "src", here / "out", copy_function=link)
    for name in ("model.gguf", "plot.svg"):
        link(here / "src/model.safetensors", here / "out" / name)
    assert run("quantize src out --round --overwrite --plot out/plot.svg") == 0
    assert tree(here / "src") == before


def test_an_output_inside_the_source_and_the_reverse(here):
    before = tree(here / "src")
    assert run("quantize src src/int4 --round") == run("quantize src src/again --round") == 0
    assert tree(here / "src/int4").keys() == tree(here / "src/again").keys()
    assert run("quantize src . --round --overwrite") == 0
    assert before.items() <= tree(here / "src").items()


def test_the_rest_arrives_and_nothing_earlier_lingers(here):
    write(here / "src", {"original/model.pth": "x", "original/params.json": "{}", ".git/HEAD": "x"})
    assert run("quantize src out --round") == run("convert out awq --format awq") == 0
    for name in ("out", "awq"):
        found = tree(here / name)
        assert {name: found[name].decode() for name in EXTRAS} == EXTRAS
        assert not any(name.startswith(("original", ".git")) for name in found)
        assert AutoTokenizer.from_pretrained(name).chat_template == TEMPLATES
    mine = {"tokenizer_notes.txt": "a", "train.py": "b", "README.md": "edited", "my.model": "c"}
    write(here / "out", mine)
    assert run("quantize src out --round --overwrite") == 0
    assert run("quantize bare out --round --overwrite") == run("quantize bare new --round") == 0
    assert tree(here / "out") == tree(here / "new") | {k: v.encode() for k, v in mine.items()}
    assert not (here / "out/additional_chat_templates").exists()


def test_gguf_and_safetensors_replace_each_other(here):
    pytest.importorskip("gguf")
    assert run("quantize src out --round") == 0
    assert run("quantize bare out --round --overwrite --format gguf") == 0
    assert os.listdir("out") == ["model.gguf"]
    assert run("convert out/model.gguf out --overwrite --format gguf") == 1
    assert run("convert out/model.gguf out --overwrite") == 0
    assert (here / "out/model.gguf").exists()  # it was the source
    assert run("quantize bare out --round --overwrite") == 0
    assert not (here / "out/model.gguf").exists()


@pytest.mark.parametrize("owner, function", [(shutil, "copyfile"), (os, "replace")])
def test_a_failure_after_the_weights_changes_nothing(here, monkeypatch, owner, function):
    assert run("quantize bare out --round") == 0
    before, real, failed = tree(here / "out"), getattr(owner, function), []

    def full_disk(source, target):
        if target.name == "tokenizer.json" and not failed:
            failed.append(target)
            raise OSError("No space left on device")
        return real(source, target)

    monkeypatch.setattr(owner, function, full_disk)
    assert run("quantize src out --round --overwrite") == 1
    assert failed and tree(here / "out") == before


def test_a_killed_run_is_taken_up_by_the_same_command(here, monkeypatch):
    write(here, {"text.txt": "The quick brown fox.\n" * 9})
    text = "--calibration text.txt --samples 2 --length 32 --fast"
    command = f"quantize bare out {text} --work-dir out/work"
    with monkeypatch.context() as killed:
        killed.setattr(shutil, "rmtree", lambda *args, **options: None)
        killed.setattr(shutil, "copyfile", lambda *args: 1 / 0)
        assert run(command) == 1
    assert any((here / "out").glob(f"{writing.PARTIAL}*"))
    assert run(command) == 0
    assert not any((here / "out").rglob(f"{writing.PARTIAL}*"))
    assert run(command) == 1


def test_a_hub_model_brings_its_files_and_its_cache_is_left_alone(here, monkeypatch):
    snapshot = here / "models--a--b/snapshots/0"

    def download(name, allow_patterns, ignore_patterns=()):
        for file in tree(here / "src"):
            wanted = any(fnmatch(file, glob) for glob in allow_patterns)
            if wanted and not any(fnmatch(file, glob) for glob in ignore_patterns):
                (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
                (snapshot / file).write_bytes((here / "src" / file).read_bytes())
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(
        "qsubclass.checkpoints.folder_source.FolderSource.load",
        lambda *args: tiny_llama(1, intermediate_size=64),
    )
    assert run("quantize a/b out --round") == run("quantize src local --round") == 0
    assert tree(here / "out").keys() == tree(here / "local").keys()
    assert run(f"quantize a/b {snapshot} --round --overwrite") == 1


def test_tensors_that_the_model_does_not_use_are_named(here):
    edit_tensors(here / "bare", lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(4, 4)}))
    with pytest.warns(UserWarning, match="'mtp.fc.weight'"):
        qsubclass.quantize_pretrained("bare", qsubclass.int4_weight_only(32))


def test_a_saved_tokenizer_replaces_the_earlier_one(here):
    save_quietly(random_llama(), here / "src", tokenizer=byte_tokenizer())
    assert AutoTokenizer.from_pretrained("src").chat_template is None
    assert (here / "src/LICENSE").exists()


def test_output_is_valid_whatever_the_file_holds(here, capsys):
    write(here, {"text.txt": "The quick brown fox."})
    command = "eval bare --text text.txt --json"
    edit_tensors(here / "bare", lambda tensors: tensors["model.norm.weight"].fill_(1e6))
    assert run(command) == 0
    assert json.loads(capsys.readouterr().out)["perplexity"] is None
    edit_tensors(here / "bare", lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    assert run(command) == 1
    assert "NaN" in capsys.readouterr().err

    model = torch.nn.ModuleDict({"a\x1b[31m\nred\u202e": torch.nn.Linear(64, 64)})
    qsubclass.quantize_(model, qsubclass.int4_weight_only(32))
    qsubclass.save(model, "file.safetensors")
    assert run("inspect file.safetensors") == 0
    assert "a?[31m?red?" in capsys.readouterr().out


@pytest.mark.parametrize("options", ["--round", "--round --type bell4", "--round --format gptq"])
def test_a_tensor_that_the_model_does_not_use_is_copied(options, here, capsys):
    draft = torch.randn(8, 64)
    edit_tensors(here / "bare", lambda tensors: tensors.update({"mtp.fc.weight": draft}))
    assert run(f"quantize bare out {options}") == 0
    assert "mtp.fc.weight" in capsys.readouterr().out
    assert run("convert out again") == 0
    for name in ("out", "again"):
        assert torch.equal(load_file(here / name / "model.safetensors")["mtp.fc.weight"], draft)


def test_a_name_that_ends_in_gguf_is_such_a_file(here):
    assert run("quantize bare out --round --group-size 32") == 0
    assert run("convert out small.gguf") == 0
    assert (here / "small.gguf").read_bytes()[:4] == b"GGUF"
    assert run("convert out small.gguf") == run("convert small.gguf small.gguf --overwrite") == 1
    assert {path.name for path in here.iterdir()} == {"src", "bare", "out", "small.gguf"}


def test_a_target_goes_with_any_format_that_it_reads(here):
    tiny_llama(1, vocab_size=256, hidden_size=128, intermediate_size=128).save_pretrained("bare")
    write(here, {"a.txt": "The river is high. " * 20})
    how = "--calibration a.txt --length 64 --target vllm --format gptq"
    assert run(f"quantize bare out --mean-bits 12 {how}") == 0
    config = json.loads((here / "out" / "config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "gptq"
