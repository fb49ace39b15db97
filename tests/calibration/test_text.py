"""Calibration text, as users save it."""

import csv
import gzip
import io
import itertools
import json

import pytest
from reference import byte_tokenizer

from qsubclass import text_batches
from qsubclass.calibration.text import files

TEXTS = ["Café, s'il vous plaît; merci", 'He said "no"\tand left', "日本語 | 2,5"]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer(chat_template=TEMPLATE)


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(name, content, saved_as="utf-8", **options):
        path = tmp_path / name
        path.write_bytes(content.encode(saved_as))
        return "".join(tokenizer.decode(w[0]) for w in text_batches(path, tokenizer, **options))

    return read


def table(rows, separator=","):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows(rows)
    return file.getvalue()


NUMBERED = [("id", " Text "), *enumerate(TEXTS)]
FILES = [
    ("a.txt", "\n".join(TEXTS)),
    ("a.TXT", "\n\n \n".join(TEXTS) + "\n\n"),
    ("a.jsonl", "\n\n".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) for t in TEXTS)),
    ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
    *(("a.csv", table(NUMBERED, separator)) for separator in ",;\t|"),
    ("a.csv", "sep=;\nMy corpus, 2024;\n;\n" + table(NUMBERED, ";") + ";\n\n"),
    ("a.csv", "My corpus\nExported today\n" + table([["text"], *zip(TEXTS, strict=True)], ";")),
    ("a.csv", table([["text"], *zip(TEXTS, strict=True)], ";")),
]


@pytest.mark.parametrize("name, content", FILES)
def test_every_way_of_saving_reads_alike(read, name, content):
    encodings = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]
    for encoding, newline in itertools.product(encodings, ["\n", "\r\n", "\r"]):
        assert read(name, content.replace("\n", newline), encoding) == "\n".join(TEXTS) + "\n"


def test_conversations_use_the_chat_template(read):
    lines = [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]},
        {"conversations": [{"from": "human", "value": "Bye"}]},
    ]
    assert (
        read("a.jsonl", "\n".join(map(json.dumps, lines))) == "<user>Hi<assistant>Yo\n<user>Bye\n"
    )
    with pytest.raises(ValueError, match="no chat template"):
        text_batches(lines, byte_tokenizer())


def test_named_field_and_encoding(read):
    content = 'q,a\nwhy,"café\nau lait"\n'
    assert read("a.csv", content, "cp1252", field="a", encoding="cp1252") == "café\nau lait\n"


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
@pytest.mark.parametrize(
    "text", ["café “au lait”", "Größe: 5 € – naïve œuvre…", "plain words " * 500 + "señor"], ids=len
)
def test_windows_own_encoding_needs_no_name(read, name, text):
    content = {
        "a.txt": f"{text}\n",
        "a.csv": table([("id", "text"), (1, text)]),
        "a.jsonl": json.dumps({"text": text}, ensure_ascii=False),
    }[name]
    assert read(name, content, "cp1252") == read(name, content) == f"{text}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_that_is_longer_than_what_is_sampled(read, encoding, monkeypatch):
    for size in range(400, 440, 4):
        monkeypatch.setattr(files, "_HEAD_BYTES", size)
        assert read("a.txt", (TEXTS[2] + "\n") * 90, encoding) == (TEXTS[2] + "\n") * 90


def test_reads_only_what_it_needs(tokenizer):
    windows = text_batches(itertools.repeat("endless"), tokenizer, samples=3, length=5)
    assert [tokenizer.decode(w[0]) for w in windows] == ["endle", "ss\nen", "dless"]


def test_each_window_gets_the_special_tokens():
    tokenizer = byte_tokenizer(bos_token="<s>")
    tokenizer.add_bos_token = True
    windows = text_batches(["abcde"], tokenizer, length=4)
    assert [tokenizer.decode(w[0]) for w in windows] == ["<s>abc", "<s>de\n"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", " \n\n", "holds no text"),
        ("a.csv", "", "holds no text"),
        ("a.txt", " \n" * 600_000 + "café au lait", "save it as UTF-8"),
        ("a.json", "[]", "holds no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not one whole JSON value"),
        ("a.jsonl", '{"text": 3}', "line 1 holds 3"),
        ("a.jsonl", '{"prompt": "a", "content": "b"}', "several fields could be the text"),
        ("a.csv", "q;a\n1;2", r"among \['q', 'a'\]"),
        ("a.csv", "id,text\n1,one, two", "line 2 has 3 fields"),
        ("a.csv", 'id,text\n1,"never closed\n2,b', "line 3: unexpected end of data"),
        ("a.jsonl", "x" * (files.MAX_RECORD + 1), "line 1 is over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_name_the_cause(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(name, content, "cp1252", samples=10**6)


def decoded(source, tokenizer, **options):
    return "".join(tokenizer.decode(w[0]) for w in text_batches(source, tokenizer, **options))


def test_indentation_is_kept(read, tokenizer):
    code = "  def f(x):  \n    if x:\n\t\treturn 1\n"
    assert read("a.txt", code) == read("a.jsonl", json.dumps(code)) == code
    assert read("a.csv", table([("id", "text"), *enumerate(code.splitlines())])) == code
    assert decoded([code], tokenizer) == decoded(code.splitlines(), tokenizer) == code


def test_a_long_line_is_not_broken(read):
    line = "word " * 14000
    assert read("a.txt", line, length=2**17) == line + "\n"


def test_a_dict_of_columns_or_one_row(tokenizer):
    turn = [{"role": "user", "content": "Hi"}]
    assert decoded({"id": [1, 2], "text": ["One", "Two"]}, tokenizer) == "One\nTwo\n"
    assert decoded({"text": "One"}, tokenizer) == "One\n"
    for source in ({"messages": turn}, {"messages": [turn]}):
        assert decoded(source, tokenizer) == "<user>Hi\n"
    with pytest.raises(ValueError, match="name the field"):
        decoded({"train": ["One"], "test": ["Two"]}, tokenizer)


def test_a_templates_own_opening_token_is_not_doubled():
    tokenizer = byte_tokenizer(bos_token="<s>", chat_template="{{ bos_token }}" + TEMPLATE)
    tokenizer.add_bos_token = True
    windows = text_batches([[{"role": "u", "content": "Hi"}]] * 2, tokenizer, length=5)
    assert [tokenizer.decode(w[0]) for w in windows] == [
        "<s><u>H",
        "<s>i\n<s><",
        "<s>u>Hi",
        "<s>\n",
    ]


def test_a_messages_words_are_never_lost_in_silence(tokenizer):
    for message in ({"text": "Rain?"}, {"parts": ["Rain?"]}, {"content": None, "text": "Rain?"}):
        with pytest.raises(ValueError, match='"content"'):
            decoded([[{"role": "user", **message}]], tokenizer)
    parts = {"role": "user", "content": [{"type": "text", "text": "Rain?"}]}
    call = {"role": "assistant", "tool_calls": [{"name": "weather"}]}
    assert decoded([[parts, call]], tokenizer) == "<user>Rain?<assistant>\n"
    choosy = byte_tokenizer(chat_template="{{ messages[-1].content }}")
    with pytest.warns(UserWarning, match="role 'system'"):
        decoded([[{"role": "system", "content": "Hush"}, parts]], choosy)


@pytest.mark.parametrize(
    "content",
    [
        "kind,review\nimage,One\ntext,Two\nvideo,Three\n",
        "kind,review\n\nimage,One\n\ntext,Two\n\nvideo,Three\n",
        "id,review\n1,One\n2,a;text;b\n3,Three\n",
        "review\nOne\ntext\nThree\n",
    ],
)
def test_a_row_is_not_taken_for_the_header(read, content):
    with pytest.raises(ValueError, match=r"line 1: .* name the field"):
        read("a.csv", content)
    assert read("a.csv", content, field="review").startswith("One\n")


def test_stray_quotes_do_not_join_rows(read):
    with pytest.raises(ValueError, match="line 4 closes a quote"):
        read("a.tsv", 'id\ttext\n101\t"Open quote\n102\tMiddle\n103\tA nail of 5"\n')
    assert read("a.tsv", 'id\ttext\n1\t"if x:\n\treturn"\n2\t5"\n') == 'if x:\n\treturn\n5"\n'


ASKED = "<user>First one<assistant>Second one"
ALPACA = {"instruction": "First one", "input": "", "output": "Second one"}
TURNS = [{"from": "human", "value": "First one"}, {"from": "gpt", "value": "Second one"}]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", json.dumps({"prompt": "First one", "completion": "Second one"})),
        ("a.csv", "prompt,response\nFirst one,Second one\n"),
        ("a.json", json.dumps([ALPACA], indent=2)),
        ("a.json", json.dumps([{"id": 1, "conversations": TURNS}])),
        ("a.json", json.dumps({"question": ["First one"], "answer": ["Second one"]})),
    ],
)
def test_a_question_and_its_answer_both_arrive(read, name, content):
    assert read(name, content).strip() == ASKED


def test_an_exchange_needs_no_chat_template():
    assert decoded([ALPACA], byte_tokenizer()).split() == ["First", "one", "Second", "one"]


def test_parts_that_spell_their_text_otherwise():
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    chat = [{"role": "user", "content": [{"type": "text", "value": "Is the river high?"}]}]
    assert decoded([chat], byte_tokenizer(chat_template=template)).strip() == "Is the river high?"


def test_compressed_files_folders_and_the_home_folder(read, tmp_path, tokenizer, monkeypatch):
    lines = "\n".join(json.dumps({"text": text}) for text in TEXTS)
    expected = read("a.jsonl", lines)
    assert read("lines.json", lines) == read("wiki.test.raw", "\n".join(TEXTS)) == expected
    (folder := tmp_path / "set" / "data").mkdir(parents=True)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (folder.parent / "README.md").write_text("A card.")
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (folder / "a.jsonl.gz", folder.parent, "~/a.jsonl"):
        assert decoded(source, tokenizer) == expected
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode())[:-12])
    with pytest.raises(ValueError, match=r"a\.jsonl\.gz is damaged"):
        decoded(folder, tokenizer)


def test_parquet_and_empty_cells(tmp_path, tokenizer):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    expected, file = decoded(TEXTS, tokenizer), tmp_path / "a.parquet"
    parquet.write_table(arrow.table({"id": [1, 2, 3, 4], "text": [None, *TEXTS]}), file)
    assert decoded(file, tokenizer) == expected
    assert decoded({"text": [float("nan"), *TEXTS]}, tokenizer) == expected
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match="is damaged, or is not a Parquet file"):
        decoded(file, tokenizer)
