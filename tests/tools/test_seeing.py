"""Images through the Auto classes, the pipeline, the command line, training and the benchmark."""

import json

import pytest
import torch
import transformers
from diffusion_lfm.engine.prompts.images import chat_inputs, with_images
from diffusion_lfm.tools.chat import user
from diffusion_lfm.tools.cli.main import main
from helpers import ROOT, load
from safetensors.torch import load_file
from vision_models import asking, picture, stock_text

pytestmark = [pytest.mark.filterwarnings("ignore:diffusion.safetensors was not trained"), pytest.mark.slow]


def test_the_auto_classes_and_the_pipeline(smol, smol_stock):
    chat, options = asking(picture(1), "What?"), {"trust_remote_code": True, "base_model": smol}
    expected = stock_text(*smol_stock, chat)
    processor = transformers.AutoProcessor.from_pretrained(ROOT, **options)
    model = transformers.AutoModelForImageTextToText.from_pretrained(ROOT, **options)
    assert stock_text(model, processor, chat) == expected
    pipe = transformers.pipeline(
        "image-text-to-text", str(ROOT), trust_remote_code=True, model_kwargs={"base_model": smol}
    )
    assert pipe(chat, max_new_tokens=8, return_full_text=False)[0]["generated_text"] == expected


def test_a_saved_repository_serves_the_pipeline(smol, smol_stock, tmp_path):
    load(ROOT, base_model=smol).save_pretrained(tmp_path)
    pipe, chat = (
        transformers.pipeline("image-text-to-text", str(tmp_path), trust_remote_code=True),
        asking(picture(1), "?"),
    )
    assert pipe(chat, max_new_tokens=8, return_full_text=False)[0]["generated_text"] == stock_text(*smol_stock, chat)


def test_a_text_backbones_processor_is_its_tokenizer(adapter_folder, tok):
    base = adapter_folder("lfm2").parent / "base"
    found = transformers.AutoProcessor.from_pretrained(ROOT, trust_remote_code=True, base_model=base)
    assert found.encode("Hello") == tok.encode("Hello")


def test_generate_with_images(cli, smol, smol_stock, tmp_path):
    files, words = [tmp_path / "1.png", tmp_path / "2.png"], ["--base-model", smol, "--max-new-tokens", 8]
    for seed, file in enumerate(files):
        picture(seed).save(file)
    for count in range(3):
        flags = [word for file in files[:count] for word in ("--image", file)]
        expected = stock_text(*smol_stock, asking(*map(picture, range(count)), "What?"))
        assert cli("generate", "What?", *words, *flags).out == expected + "\n"

    (tmp_path / "broken.png").write_bytes(files[0].read_bytes()[:60])
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "What?", "image": "1.png"}')
    for wrong, message in (
        (["What?", "--image", files[0]], "reads no images"),
        (["What?", *words, "--image", tmp_path / "broken.png"], "broken.png is cut short"),
        (["--prompts", prompts, *words, "--image", files[0]], "one prompt"),
        (["--prompts", prompts, *words], "line 1: it names an image"),
    ):
        assert message in cli("generate", *wrong, status=1).err


def test_a_question_about_the_image_tag_stays_text(smol, smol_stock):
    model, processor = load(ROOT, base_model=smol), smol_stock[1]
    tokenizer, images = model.default_tokenizer(), [picture(1), picture(2)]
    stock = processor.apply_chat_template(asking(*images, "What?"), add_generation_prompt=True, tokenize=True)[0]
    assert chat_inputs(model, tokenizer, user("What?"), images)["input_ids"][0].tolist() == stock

    question = "What is <image><end_of_utterance>?"
    ids = chat_inputs(model, tokenizer, user(question), images)["input_ids"][0].tolist()
    assert tokenizer.decode(ids) == tokenizer.decode(stock).replace("What?", question)
    assert [i for i in ids if i in tokenizer.all_special_ids] == [i for i in stock if i in tokenizer.all_special_ids]
    assert model.vision().placeholder not in chat_inputs(model, tokenizer, user(question))["input_ids"]
    with pytest.raises(ValueError, match="2 placeholders for 1 images"):
        with_images(model, [model.vision().placeholder] * 2, images[:1])


def train(smol, folder, records):
    (file := folder / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    words = ["--base-model", smol, "--prompts", file, "--output", folder / "out", "--steps", 4, "--max-new-tokens", 8]
    return main(["train", *map(str, words), "--sampled-share", "0", "--device-map", "cpu"])


def test_training_reads_the_records_images(smol, smol_stock, tmp_path, capsys):
    (tmp_path / "frames").mkdir()
    for seed in range(3):
        picture(seed).save(tmp_path / "frames" / f"{seed}.png")
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A thing."}]
    records = [
        {"prompt": "What?", "response": "A thing.", "image": "frames/0.png"},
        {"conversations": turns, "Image": "frames\\1.png"},
        {"prompt": "What?", "images": ["frames/1.png", "frames/2.png"]},
        {"prompt": "What?", "image": ""},
    ]
    assert train(smol, tmp_path, records) == 0

    (stock, processor), work = smol_stock, tmp_path / "out" / "work"
    traces = [load_file(file)["top_logprobs"][0].float() for file in work.glob("traces/*/*")]
    assert len(traces) == len(records)
    for seeds in ([0], [1], [1, 2], []):  # what was learnt is what the stock model thinks of these very images
        given = processor.apply_chat_template(
            asking(*map(picture, seeds), "What?"),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        top = stock(**given).logits[0, -1].log_softmax(-1).topk(16).values
        assert sum(torch.allclose(top, trace, atol=5e-3) for trace in traces) == 1
    ((answer,),) = (json.loads(file.read_text()) for file in work.glob("answers-to-image-prompts/*"))
    chat = asking(picture(1), picture(2), "What?")
    assert processor.decode(answer, skip_special_tokens=True) == stock_text(stock, processor, chat)
    assert stock_text(load(tmp_path / "out"), processor, chat, pacing=False) == stock_text(stock, processor, chat)

    picture(9).save(tmp_path / "frames" / "0.png")
    assert train(smol, tmp_path, records) == 1
    assert "prompts" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(("image", "message"), [("none.png", "not a file"), (7, "path"), ("records.jsonl", "formats")])
def test_training_names_the_record_of_a_bad_image(smol, tmp_path, capsys, image, message):
    assert train(smol, tmp_path, [{"prompt": "Hi"}, {"prompt": "What?", "image": image}]) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert "line 2" in error and message in error


@pytest.mark.outside
def test_the_benchmark_tells_the_vision_encoder_from_the_prompt(cli, smol, tmp_path):
    picture(1).save(file := tmp_path / "1.png")
    contenders = ["--contender", "transformers", "--contender", "autoregressive"]
    text = cli(
        "bench", "--base-model", smol, "--images", file, "--max-new-tokens", 4, "--output", tmp_path, *contenders
    ).out
    assert "| First token | Vision encoder | Prompt |" in text
    for entry in json.loads((tmp_path / "images.json").read_text())["contenders"]:
        (run,) = entry["runs"]
        assert run["same"] == 1 and 0 < run["tower"] < run["first_token"]
