"""Small vision backbones, and prompts for them.

LFM2-VL's and LFM3-VL's image processors need torchvision, so their outputs are built here, in the layouts that the
stock models read. SmolVLM's processor is the real one.
"""

import numpy as np
import torch
import transformers
from helpers import ARCHITECTURES, batch, tiny_backbone, tiny_tokenizer
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

IMAGE, SIZE = 400, 448  # the placeholder's id in prompts that are built by hand; the vocabulary
_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_SMOL = {"vision_config": _ENCODER | {"image_size": 16}, "scale_factor": 2}
FAMILIES = {
    "idefics3": ("llama", _SMOL | {"tie_word_embeddings": False}),
    "smolvlm": ("llama", _SMOL | {"tie_word_embeddings": True}),
    "lfm2_vl": ("lfm2", {"vision_config": _ENCODER | {"num_patches": 16}, "projector_hidden_size": 24}),
}
if "lfm3" in ARCHITECTURES and hasattr(transformers, "Lfm3VlConfig"):
    _LFM3 = _ENCODER | {"num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]}
    FAMILIES["lfm3_vl"] = ("lfm3", {"vision_config": _LFM3, "projector_hidden_size": 24})
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn['role'] }}: "
    "{% for part in ([{'type': 'text', 'text': turn['content']}] if turn['content'] is string else turn['content']) %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% elif part['type'] == 'image' %}<image>{% endif %}"
    "{% endfor %}<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def tiny_vision_backbone(kind, placeholder=IMAGE, **text_changes):
    language, settings = FAMILIES[kind]
    text = tiny_backbone(language, vocab_size=SIZE, **text_changes).config.to_dict()
    config = AutoConfig.for_model(kind, text_config=text, image_token_id=placeholder, pad_token_id=0, **settings)
    model = AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_((weight + 0.1 * torch.randn_like(weight)).bfloat16())
    return model


def save_with_processor(folder):
    """A tiny SmolVLM, whole."""
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    images = Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 16})
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    tiny_vision_backbone("idefics3", tokenizer.convert_tokens_to_ids("<image>")).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _grid(kind, seed):
    """Patches down and across."""
    return (4, 4) if FAMILIES[kind][0] == "llama" else (4, 2 + 2 * (seed % 3))


def _pixels(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def prompt(kind, seeds, question=(334, 240, 358)):
    """With the image of each seed."""
    ids = [1, 17]
    for height, width in (_grid(kind, seed) for seed in seeds):
        ids += [IMAGE] * (height * width // 4) + [99]
    return ids + list(question)


def inputs(kind, *rows, **options):
    """What the processor would return for prompts with these lists of seeds."""
    made, seeds = batch([prompt(kind, row, **options) for row in rows]), [seed for row in rows for seed in row]
    if not seeds:
        return made
    grids = torch.tensor([_grid(kind, seed) for seed in seeds])
    if kind == "lfm3_vl":
        pixels = [_pixels(seed, int(grid.prod()), 96) for seed, grid in zip(seeds, grids, strict=True)]
        return made | {"pixel_values": torch.cat(pixels), "image_grid_thw": torch.cat([grids[:, :1] // 4, grids], 1)}
    if kind == "lfm2_vl":
        mask = (torch.arange(32) < grids.prod(dim=1, keepdim=True)).int()
        pixels = torch.stack([_pixels(seed, 32, 48) for seed in seeds]) * mask[..., None]
        return made | {"pixel_values": pixels, "spatial_shapes": grids, "pixel_attention_mask": mask}
    pixels = torch.zeros(len(rows), max(map(len, rows)), 3, 16, 16)
    for i, row in enumerate(rows):
        for j, seed in enumerate(row):
            pixels[i, j] = _pixels(seed, 3, 16, 16)
    return made | {"pixel_values": pixels, "pixel_attention_mask": pixels.any(dim=2).long()}


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)).resize((40, 30))


def asking(*parts):
    """A user's turn, of pictures and texts."""
    kinds = ("text" if isinstance(part, str) else "image" for part in parts)
    return [{"role": "user", "content": [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]}]


def stock_text(model, processor, chat, **options):
    """By transformers' own conventions."""
    given = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(**given, **{"max_new_tokens": 8, "do_sample": False} | options)
    return processor.decode(output[0, given["input_ids"].shape[1] :], skip_special_tokens=True)
