"""Vision-language models: tree against padded and transformers, samplers against the trainer."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForImageTextToText

import trimtab
from families import FAMILIES
from helpers import PROMPT, make_episode, make_policy
from trimtab.datasets.storage import read_episodes, write_episodes
from trimtab.episodes import ImageToken, Row, Turn, position_shift, vocabulary_ids
from trimtab.errors import DataError, EpisodeError, SettingsError
from trimtab.images import Image, content_of, images_of
from trimtab.inference.base import SamplingRequest
from trimtab.inference.hf import HFSampler
from trimtab.inference.paged import sampler as paged
from trimtab.inference.prefix_cache import PrefixCacheSampler
from trimtab.models import vision
from trimtab.models.critic import Critic
from trimtab.models.kernels.activation_checkpointing import enable_activation_checkpointing
from trimtab.models.loading import load_chat_tokenizer
from trimtab.models.lora import adapted_layers, add_adapters
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import PrefixTree
from trimtab.models.settings import ComputeSettings, LoraSettings, VisionSettings
from trimtab.models.weights import export
from trimtab.recipes import recipe_text
from trimtab.settings import parse_yaml
from trimtab.transcripts import trained_text
from vision_families import VISION_FAMILIES

TEMPERATURE = 0.7


def noise(seed, height, width):
    return Image.of(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


WIDE, OTHER_WIDE, TALL = noise(0, 16, 40), noise(1, 16, 40), noise(2, 32, 24)


def user(*pieces):
    return {"role": "user", "content": content_of(*pieces)}


SYSTEM, ANSWER = {"role": "system", "content": "Lake"}, {"role": "assistant", "content": "left"}
CHATS = [
    [SYSTEM, user("See ", WIDE, " now")],
    [SYSTEM, user("See ", OTHER_WIDE, " now")],
    [SYSTEM, user("See ", WIDE, " now"), ANSWER, user(TALL, WIDE)],
    [SYSTEM, user("See ", WIDE, " now"), ANSWER, user(TALL, OTHER_WIDE, "?")],
    [SYSTEM, user("See nothing")],
    [SYSTEM, user("See ", WIDE, " now")],
]
every_family = pytest.mark.parametrize("family", VISION_FAMILIES)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: VISION_FAMILIES[family](tmp_path_factory.mktemp("model")))


@pytest.fixture
def load(folder_of):
    def load(family, train_tower=False, processor=None, **compute):
        settings = VisionSettings(train_tower=train_tower, processor=processor or {})
        compute = ComputeSettings(device="cpu", **compute)
        return Policy.load(folder_of(family), PROMPT, compute, vision=settings)

    return load


def prompts_of(policy):
    return [policy.chat_tokenizer.encode_prompt(chat) for chat in CHATS]


def rows_of(policy):
    replies = [(10, 11, 12), (10, 11, 12), (13, 14), (15,), (16, 17, 18, 19), (10, 20)]
    return list(map(Row.of_turn, prompts_of(policy), replies))


def logp(model, rows):
    scores = model.compute_logprobs(rows, TEMPERATURE)
    return scores.logp[scores.mask]


def stock_logp(model, policy):
    """Uses only transformers' own template, processor and forward pass, on one row at a time."""
    images = policy.chat_tokenizer.image_processor
    processor, parts = images._processor, []
    for chat, row in zip(CHATS, rows_of(policy), strict=True):
        as_parts = [
            each | {"content": [{"type": "text", "text": each["content"]}]}
            if isinstance(each["content"], str)
            else each
            for each in chat
        ]
        text = processor.tokenizer.apply_chat_template(
            as_parts, tokenize=False, add_generation_prompt=True
        )
        pictures = [each.to_pil() for each in images_of(chat)] or None
        inputs = dict(processor(text=[text], images=pictures, return_tensors="pt"))
        reply = torch.tensor([row.ids[-sum(row.mask) :]])
        inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], 1)
        assert tuple(inputs["input_ids"][0].tolist()) == vocabulary_ids(row.ids)
        del inputs["attention_mask"]
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], 0 * reply], 1)
        logits = model(**inputs).logits[0, -reply.shape[1] - 1 : -1] / TEMPERATURE
        logits[:, list(images.banned_ids)] = -torch.inf
        parts.append(logits.log_softmax(-1).gather(1, reply.T)[:, 0])
    return torch.cat(parts)


def with_gradients(model, values):
    (values * torch.linspace(-1, 2, len(values))).mean().backward()
    return values, {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None
    }


def count_encoded(monkeypatch):
    seen, run = [], vision.Vision._run_tower
    monkeypatch.setattr(vision, "CACHE", vision.ImageCache(0))
    monkeypatch.setattr(
        vision.Vision,
        "_run_tower",
        lambda self, model, images, pixels: seen.extend(images) or run(self, model, images, pixels),
    )
    return seen


@pytest.mark.parametrize("train_tower", [False, True], ids=["frozen", "trained"])
@every_family
def test_tree_and_padded_paths_match_transformers(family, train_tower, load, folder_of):
    stock = AutoModelForImageTextToText.from_pretrained(folder_of(family))
    if not train_tower:
        vision.freeze_tower(stock)
    expected = with_gradients(stock, stock_logp(stock, load(family)))
    assert any("vis" in name for name in expected[1]) == train_tower
    for path in ("padded", "all logits", "tree", "recomputed"):
        policy = load(family, train_tower, prefix_tree=path in ("tree", "recomputed"))
        assert policy.logprob_model.use_tree == policy.compute.prefix_tree
        policy.logprob_model.use_chunked_head &= path != "all logits"
        if path == "recomputed":
            enable_activation_checkpointing(policy.model)
        scores = policy.logprob_model(rows_of(policy), TEMPERATURE)
        found = with_gradients(policy.model, scores.logp[scores.mask])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
        assert scores.entropy.isfinite().all()
        # The first two rows differ only in their pixels.
        assert (scores.logp[0] - scores.logp[1]).abs().max() > 2e-3


@pytest.mark.parametrize("kind", [PrefixCacheSampler, paged.PagedSampler, HFSampler])
@every_family
def test_each_sampler_tells_pictures_apart_as_the_trainer_does(family, kind, load, monkeypatch):
    monkeypatch.setattr(paged, "_MAX_PREFILL_TOKENS", 7)  # Passes then end inside pictures.
    policy = load(family, cache_tokens=90, prefix_tree=kind is not HFSampler)
    sampler, prompts = kind(policy), prompts_of(policy)
    assert vocabulary_ids(prompts[0]) == vocabulary_ids(prompts[1])
    picture = policy.chat_tokenizer.encode_prompt([user(TALL)])
    for _ in range(2):  # The second turn continues the first one.
        replies = sampler.sample([SamplingRequest(each, 0) for each in prompts], TEMPERATURE, 4)
        assert abs(replies[0].logprobs[0] - replies[1].logprobs[0]) > 1e-4
        rows = [Row.of_turn(p, each.ids) for p, each in zip(prompts, replies, strict=True)]
        reported = [value for each in replies for value in each.logprobs]
        assert logp(policy.logprob_model, rows).tolist() == pytest.approx(reported, abs=2e-4)
        prompts = [row.ids + picture for row in rows]


@pytest.mark.parametrize("kind", [PrefixCacheSampler, paged.PagedSampler, HFSampler])
def test_no_reply_holds_an_image_token_even_if_the_model_prefers_it(kind, load):
    policy = load("Qwen3-VL")
    banned, head = policy.chat_tokenizer.image_processor.banned_ids, policy.model.lm_head
    head.bias = torch.nn.Parameter(torch.zeros(head.out_features))
    head.bias.data[list(banned)] = 30.0
    (prompt, *_) = prompts_of(policy)
    (reply,) = kind(policy).sample([SamplingRequest(prompt, 0)], TEMPERATURE, 4)
    assert len(banned) == 2
    assert not set(banned) & set(reply.ids)
    scored = logp(policy.logprob_model, [Row.of_turn(prompt, reply.ids)])
    assert scored.tolist() == pytest.approx(reply.logprobs, abs=2e-4)
    assert scored.min() > -20


def test_a_frozen_tower_encodes_a_picture_once_for_sampler_policy_reference_and_critic(
    load, monkeypatch
):
    seen = count_encoded(monkeypatch)
    policy, reference, body = (load("Qwen3-VL") for _ in range(3))
    requests, rows = [SamplingRequest(each, 0) for each in prompts_of(policy)], rows_of(policy)
    PrefixCacheSampler(policy).sample(requests, 1.0, 2)
    reference.logprob_model.compute_logprobs(rows)
    policy.logprob_model(rows).logp.sum().backward()
    assert Critic(body.logprob_model)(rows).logp.shape == (len(rows), 4)
    assert sorted(seen, key=str) == sorted([WIDE, OTHER_WIDE, TALL], key=str)


def test_other_tower_weights_or_processor_settings_share_no_features(load):
    policy = load("LLaVA")
    before = logp(policy.logprob_model, rows := rows_of(policy))
    darker = load("LLaVA", processor={"rescale_factor": 0.001})
    assert (logp(darker.logprob_model, rows) - before).abs().max() > 1e-3
    assert darker.chat_tokenizer.hash != policy.chat_tokenizer.hash
    policy.model.model.multi_modal_projector.linear_2.weight.data *= 3
    changed = Policy.of(policy.model, policy.chat_tokenizer.tokenizer, PROMPT, policy.compute)
    assert (logp(changed.logprob_model, rows) - before).abs().max() > 1e-3


def test_a_trained_tower_encodes_a_picture_once_a_pass_and_keeps_no_features(load, monkeypatch):
    seen, policy = count_encoded(monkeypatch), load("LLaVA", train_tower=True)
    for passes in (1, 2):
        logp(policy.logprob_model, rows_of(policy))
        assert len(seen) == 3 * passes


def test_a_cache_without_room_changes_no_result(load, monkeypatch):
    expected = logp((policy := load("SmolVLM")).logprob_model, rows := rows_of(policy))
    monkeypatch.setattr(vision, "CACHE", vision.ImageCache(0))
    assert torch.equal(logp(load("SmolVLM", image_cache_mb=0).logprob_model, rows), expected)
    assert vision.CACHE.bytes == 0


def test_the_cache_evicts_the_least_recently_used():
    held = vision.ImageCache(100)
    for name in "abac":
        if not held.get(("tower", name)):
            held.put(("tower", name), {"features": torch.zeros(10)})
    assert [bool(held.get(("tower", name))) for name in "abc"] == [True, False, True]
    assert held.bytes == 80


@every_family
def test_lora_stays_off_the_tower_and_the_export_keeps_the_processor(family, load, tmp_path):
    policy = load(family, processor={"image_mean": [0.1, 0.2, 0.3]})
    add_adapters(policy.model, LoraSettings(rank=2), 0)
    names = adapted_layers(policy.model)
    assert names
    assert all("language_model" in name or "text_model" in name for name in names)
    for layer in names.values():
        layer.lora_B["default"].weight.data.fill_(0.02)
    expected = logp(policy.logprob_model, rows_of(policy))
    export(policy, tmp_path / "model")
    loaded = Policy.load(tmp_path / "model", PROMPT, policy.compute)
    assert loaded.chat_tokenizer.hash == policy.chat_tokenizer.hash
    assert load_chat_tokenizer(tmp_path / "model", PROMPT).hash == policy.chat_tokenizer.hash
    torch.testing.assert_close(stock_logp(loaded.model, loaded), expected, atol=2e-4, rtol=0)


@every_family
def test_text_that_spells_the_image_token_stays_text(family, folder_of):
    tokenizer = load_chat_tokenizer(folder_of(family), PROMPT)
    images = tokenizer.image_processor
    text = f"a {images.placeholder} b"
    chat = [SYSTEM | {"content": text}, user(text, WIDE, text), ANSWER | {"content": text}]
    ids = vocabulary_ids(tokenizer.encode_prompt([*chat, user(text)]))
    assert ids.count(images.banned_ids[0]) == images.count_slots(WIDE)
    assert tokenizer.tokenizer.decode(list(ids)).count(text) == 5
    assert not set(images.banned_ids) & set(tokenizer.encode_reply(text))


def test_pictures_follow_tool_results_into_the_order_of_their_calls(folder_of):
    calls = [
        {"id": name, "type": "function", "function": {"name": "look", "arguments": {}}}
        for name in "ab"
    ]
    results = [
        {"role": "tool", "tool_call_id": name, "content": content_of(image)}
        for name, image in (("b", TALL), ("a", WIDE))
    ]
    chat = [user("Look"), {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    ids = load_chat_tokenizer(folder_of("Qwen3-VL"), PROMPT).encode_prompt(chat)
    shown = [each.image for each in ids if isinstance(each, ImageToken) and not each.slot]
    assert shown == [WIDE, TALL]


@every_family
def test_a_stored_turn_gets_its_pictures_back(family, folder_of, tmp_path):
    tokenizer = load_chat_tokenizer(folder_of(family), PROMPT)
    tokens = tokenizer.tokens_for(CHATS[3], (), "up")
    turn = Turn(tuple(CHATS[3]), "", "", "up", (), {}, True, tokens=tokens)
    write_episodes(tmp_path / "e.parquet", [replace(make_episode([1]), turns=(turn,))])
    (episode,) = read_episodes(tmp_path / "e.parquet")
    assert episode.turns[0].tokens.prompt == vocabulary_ids(tokens.prompt)
    assert tokenizer.row(episode.turns[0]) == Row.of_turn(tokens.prompt, tokens.reply)
    assert tokenizer.image_processor.placeholder in trained_text(tokenizer, episode)
    sent = pickle.loads(pickle.dumps(tokens.prompt))
    assert (sent, position_shift(sent)) == (tokens.prompt, position_shift(tokens.prompt))


@given(st.lists(st.lists(st.sampled_from([0, 5, WIDE, OTHER_WIDE]), max_size=4), max_size=6))
def test_the_tree_has_one_node_for_each_prefix_and_knows_its_shift(sequences):
    tree, prefixes = PrefixTree(), set()
    for items in sequences:
        ids = ()
        for item in items:
            is_text = isinstance(item, int)
            ids += (item,) if is_text else (*(ImageToken.of(5, item, n, (2, 2)) for n in range(4)),)
        assert tree.add(ids) == tree.find(ids)
        prefixes |= {ids[: at + 1] for at in range(len(ids))}
        for branch in tree.take_new():
            assert branch.shift == position_shift(ids[: branch.start])
    assert len(tree) == len(prefixes)


def test_a_prompt_that_cannot_be_shown_costs_only_its_episode(folder_of):
    tokenizer = load_chat_tokenizer(folder_of("Qwen3-VL"), PROMPT)
    with pytest.raises(EpisodeError, match="refuses a picture of 900x1 pixels"):
        tokenizer.encode_prompt([user(noise(0, 1, 900))])
    assert tokenizer.encode_prompt_within([user(*[WIDE] * 1000)], (), 100) is None
    with pytest.raises(EpisodeError, match="must hold an `Image`"):
        tokenizer.encode_prompt([{"role": "user", "content": [{"type": "image", "image": "a"}]}])
    with pytest.raises(EpisodeError, match="can show none to this model"):
        make_policy().chat_tokenizer.encode_prompt([user(WIDE)])
    tokenizer.tokenizer.chat_template = tokenizer.tokenizer.chat_template.replace("image_pad", "")
    with pytest.raises(EpisodeError, match="shows 0 of the conversation's 1 pictures"):
        tokenizer.encode_prompt([user("Lost: ", WIDE)])


def test_processor_settings_that_do_not_fit_are_refused(load):
    with pytest.raises(SettingsError, match="Did you mean 'do_image_splitting'"):
        load("SmolVLM", processor={"image_splitting": False})
    policy = load("SmolVLM", processor={"max_image_size": {"longest_edge": 8}})
    with pytest.raises(DataError, match=r"Check model\.vision\.processor"):
        logp(policy.logprob_model, rows_of(policy))


@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("Llama", r"model \(llama\) does not, because it takes only text"),
        ("Gemma 3, multimodal", r"model \(gemma3\) does not, because it attends in both"),
        ("Mistral 3, multimodal", r"model \(mistral3\) does not, because Trimtab cannot run"),
        (None, r"\(scratch\) has no vision tower"),
    ],
)
def test_a_model_that_cannot_take_pictures_is_refused_before_any_stage(family, cause, tmp_path):
    if family:
        FAMILIES[family]().config.save_pretrained(tmp_path / "model")
    model = {"name": str(tmp_path / "model") if family else "scratch"}
    settings = parse_yaml(recipe_text("tiny-vision"), "recipe") | {"model": model}
    with pytest.raises(SettingsError, match=cause):
        trimtab.train(settings, output_dir=tmp_path / "run")
    assert not (tmp_path / "run/data").exists()
