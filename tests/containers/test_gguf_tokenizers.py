"""llama.cpp, and the tokenizer that we read back, against the one that was saved."""

import json

import pytest
import transformers as hf
from checkpoints import load_tokenizer
from gguf_tools import TEMPLATE, TEXTS, byte_level, llama_cpp, tiny, write_model
from reference import byte_tokenizer
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from qsubclass.checkpoints.gguf import splitting, vocabulary
from qsubclass.checkpoints.gguf.splitting import RULES

gguf = pytest.importorskip("gguf")
LLAMA3 = PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


def sentencepiece(**options):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=first, show_progress=False)
    core.train_from_iterator(TEXTS[:2], trainer)
    model = json.loads(core.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    return hf.LlamaTokenizer(model["vocab"], merges, add_bos_token=True, **options)


TOKENIZERS = {
    "gpt-2": lambda: byte_level(use_regex=True),
    "gpt-2, without merges": byte_tokenizer,
    "smollm": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True),
    "llama-bpe": lambda: byte_level(LLAMA3, ignore_merges=True, bos=True),
    "smaug-bpe": lambda: byte_level(LLAMA3),
    "qwen2": lambda: byte_level(PRETOKENIZE_REGEX),
    "tekken": lambda: byte_level(*RULES["tekken"].patterns, ignore_merges=True, bos=True),
    "default": lambda: sentencepiece(legacy=True),
    "default, without a space": lambda: sentencepiece(add_prefix_space=False),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_all_three_tokenize_alike(name, tmp_path):
    tokenizer, file = TOKENIZERS[name](), tmp_path / "model.gguf"
    write_model(tiny(num_hidden_layers=1), file, tokenizer)
    assert gguf.GGUFReader(file).fields["tokenizer.ggml.pre"].contents() == name.split(",")[0]
    texts = [*TEXTS, "one</s>two<think>three"]
    expected, loaded = tokenizer(texts)["input_ids"], load_tokenizer(str(file))
    assert loaded(texts)["input_ids"] == expected
    assert loaded.batch_decode(expected[:-1], skip_special_tokens=True) == TEXTS
    assert (len(loaded), loaded.eos_token) == (len(tokenizer), tokenizer.eos_token)
    assert loaded.chat_template == tokenizer.chat_template
    assert llama_cpp().tokens(file, texts) == expected


@pytest.mark.parametrize("name", RULES)
def test_another_writers_name_for_a_rule_splits_as_in_llama_cpp(name, tmp_path, monkeypatch):
    monkeypatch.setattr(splitting, "rule_name", lambda spec: name)
    write_model(tiny(num_hidden_layers=1), file := tmp_path / "model.gguf", byte_level(LLAMA3))
    monkeypatch.setattr(vocabulary, "OWN_KEY", "absent")
    assert load_tokenizer(str(file))(TEXTS)["input_ids"] == llama_cpp().tokens(file, TEXTS)


def test_named_chat_templates_come_back(tmp_path):
    templates = {"default": TEMPLATE, "tool_use": "tools"}
    write_model(tiny(), tmp_path / "model.gguf", byte_tokenizer(chat_template=templates))
    assert load_tokenizer(str(tmp_path)).chat_template == templates


@pytest.mark.parametrize(
    "step, name", [(pre_tokenizers.Whitespace(), "Whitespace"), ("[a-z]+", r"Split\(\[a-z\]\+\)")]
)
def test_an_unknown_pre_tokenizer_is_refused_by_name(step, name, tmp_path):
    with pytest.raises(ValueError, match=f"pre-tokenizer, {name}"):
        write_model(tiny(), tmp_path / "model.gguf", byte_level(step))


def composing():
    tokenizer = byte_level(use_regex=True)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def stripping():
    tokenizer = byte_level(use_regex=True)
    tokenizer.add_tokens([AddedToken("<end>", rstrip=True, special=True)])
    return tokenizer


@pytest.mark.parametrize("make", [composing, stripping, lambda: sentencepiece(legacy=False)])
def test_what_llama_cpp_has_no_key_for_comes_back(make, tmp_path):
    tokenizer, texts = make(), ["a</s>a", "a<end>\nb", "e\u0301"]
    write_model(tiny(num_hidden_layers=1), tmp_path / "model.gguf", tokenizer)
    assert load_tokenizer(str(tmp_path))(texts)["input_ids"] == tokenizer(texts)["input_ids"]


@pytest.mark.filterwarnings("ignore:llama.cpp puts a space")
def test_llama_cpp_gives_a_chat_the_same_tokens_or_the_file_is_refused(tmp_path):
    template, file = "{% for m in messages %}</s>{{ m.content }}{% endfor %}", tmp_path / "a.gguf"
    tokenizer = sentencepiece(legacy=False, chat_template=template)
    write_model(tiny(num_hidden_layers=1), file, tokenizer)
    assert llama_cpp().tokens(file, ["</s>a b</s>a"]) == [tokenizer.encode("</s>a b</s>a")]
    tokenizer = stripping()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>\n.{% endfor %}"
    with pytest.raises(ValueError, match="would give every chat other tokens"):
        write_model(tiny(num_hidden_layers=1), file, tokenizer)


def test_the_models_own_ends_and_its_penalty_are_written(tmp_path):
    model, file = tiny(num_hidden_layers=1), tmp_path / "model.gguf"
    model.generation_config.update(eos_token_id=[5, 6, 7], repetition_penalty=1.1)
    write_model(model, file, byte_level(use_regex=True))
    fields = gguf.GGUFReader(file).fields
    ends = [fields[f"tokenizer.ggml.{end}_token_id"].contents() for end in ("eos", "eot", "eom")]
    assert ends == [5, 6, 7]
    assert fields["general.sampling.penalty_repeat"].contents() == pytest.approx(1.1)
