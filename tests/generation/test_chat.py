"""Conversations, against `generate` on the whole text with no kept cache."""

import pytest
import torch
import transformers as hf
from reference import byte_tokenizer

from qsubclass import FallbackWarning
from qsubclass.generation.chat import Chat, Decoding, _Streamer

pytestmark = pytest.mark.filterwarnings("error::FutureWarning:qsubclass.generation.chat")

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}a:"
FORGETFUL = TEMPLATE.replace("m.content", "m.content[:3]")
GREEDY = Decoding(max_new_tokens=6, temperature=0)


def make_chat(template=TEMPLATE, **changes):
    """Its model writes only ASCII, so that an answer is encoded as the tokens that made it."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.Qwen2Config(vocab_size=94, initializer_range=0.5, **sizes, **heads, **changes)
    model = hf.Qwen2ForCausalLM(config).eval()
    return Chat(model, byte_tokenizer(chat_template=template), GREEDY, system="S")


def expected(chat, text):
    messages = [*chat.messages, {"role": "user", "content": text}]
    ids = chat.tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=False)
    out = chat.model.generate(ids, max_new_tokens=6, do_sample=False, use_cache=False)
    return chat.tokenizer.decode(out[0, ids.shape[1] :])


@pytest.mark.parametrize("template", [TEMPLATE, FORGETFUL])
@pytest.mark.parametrize("sliding", [False, True])
def test_turns_reuse_what_they_share(template, sliding):
    chat = make_chat(template, use_sliding_window=sliding, sliding_window=5, max_window_layers=1)
    answers = []
    for text in ("one", "two", "three"):
        reference, pieces = expected(chat, text), []
        answers.append(chat.ask(text, pieces.append))
        assert answers[-1].text == reference and pieces == list(reference)
    shared = answers[1].prompt_tokens + (5 if template == TEMPLATE else 3)
    assert answers[2].reused_tokens == (0 if sliding and template == FORGETFUL else shared)


def test_an_interrupt_between_layers_spoils_no_later_turn():
    chat, calls = make_chat(), []

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt

    chat.ask("zero")
    whole = expected(chat, "one")
    chat.model.model.layers[1].register_forward_pre_hook(interrupt)
    answer = chat.ask("one")
    assert (answer.stop, answer.text) == ("interrupt", whole[:2])
    assert expected(chat, "two") == chat.ask("two").text


def test_a_full_context_ends_an_answer_and_refuses_the_next():
    chat = make_chat(max_position_embeddings=16)
    answer = chat.ask("one")
    assert (answer.stop, answer.prompt_tokens + answer.tokens) == ("context", 16)
    with pytest.raises(ValueError, match="the context is full"):
        chat.ask("two")
    assert len(chat.messages) == 3


def test_a_recurrent_model_chats_without_a_kept_cache():
    config = hf.MambaConfig(vocab_size=94, hidden_size=16, num_hidden_layers=1, eos_token_id=None)
    with pytest.warns(FallbackWarning, match="whole conversation"):
        chat = Chat(hf.MambaForCausalLM(config).eval(), make_chat().tokenizer, GREEDY)
    for text in ("one", "two"):
        assert expected(chat, text) == chat.ask(text).text


def test_a_character_of_several_tokens_is_written_whole():
    tokenizer, pieces = byte_tokenizer(), []
    stream = _Streamer(tokenizer, pieces.append)
    for token in tokenizer("?é 日本🙂")["input_ids"]:
        stream.put(torch.tensor([token]))
    assert pieces == list("é 日本🙂")
