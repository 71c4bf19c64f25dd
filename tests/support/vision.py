"""Tiny random-weight vision-language models, and what transformers alone makes of a conversation with images."""

import base64
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.tokenizers import tiny_tokenizer

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.15,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 3,
    "eos_token_id": 2,
}
_SIGLIP = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 24,
    "patch_size": 4,
    "initializer_range": 0.15,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_QWEN_VISION = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.15}
_QWEN_WIDTHS = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": {**_ROPE, "partial_rotary_factor": 1.0},
}

FAMILIES = {
    "qwen2_vl": ({"rope_parameters": _ROPE}, {**_QWEN_VISION, "embed_dim": 16, "hidden_size": 32}),
    "qwen2_5_vl": (
        {"rope_parameters": _ROPE},
        {**_QWEN_VISION, **_QWEN_WIDTHS, "window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": (
        {"rope_parameters": _ROPE},
        {**_QWEN_VISION, **_QWEN_WIDTHS, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (_LINEAR_ATTENTION, {**_QWEN_VISION, **_QWEN_WIDTHS, "num_position_embeddings": 16}),
    "gemma3": ({"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}, _SIGLIP),
    "idefics3": ({"model_type": "llama"}, _SIGLIP),
    "smolvlm": ({"model_type": "llama"}, _SIGLIP),
}
"""Each one's text and vision settings."""

_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}MARKER{% endif %}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def tiny_vision_folder(tmp_dir, family) -> Path:
    """Saves a model with its tokenizer and image processor in `tmp_dir/<family>`."""
    if family.startswith("qwen"):
        tokens = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
        marker, settings = "<|vision_start|><|image_pad|><|vision_end|>", {}
        processor = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=16 * 16, max_pixels=40 * 40)
    elif family == "gemma3":
        tokens = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
        marker, settings = "<start_of_image>", {"mm_tokens_per_image": 9}
        processor = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
    else:
        tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        marker, settings = "<image>", {"scale_factor": 3, "pad_token_id": 0}
        kind = transformers.Idefics3ImageProcessorPil if family == "idefics3" else transformers.SmolVLMImageProcessorPil
        processor = kind(size={"longest_edge": 48}, max_image_size={"longest_edge": 24})
    tokenizer = tiny_tokenizer(_TEMPLATE.replace("MARKER", marker), added_tokens=tokens)
    text, vision = json.loads(json.dumps(FAMILIES[family]))  # Configs change the tables that they are given.
    text = {**_TEXT, "vocab_size": len(tokenizer), **text}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **settings)
    config.image_token_id = tokenizer.convert_tokens_to_ids(tokens[0])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for weight in model.parameters():
            if weight.ndim == 2 and not weight.any():  # Gemma's projector starts at zero, which hides every image.
                torch.nn.init.normal_(weight, std=0.15)
    folder = Path(tmp_dir) / family
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def noise(seed, width=37, height=22):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


class Reference:
    """transformers alone: its image processor, its rule for placeholders, and the model's plain forward pass."""

    def __init__(self, folder):
        loading = {"dtype": torch.float32, "attn_implementation": "eager"}
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder, **loading).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        self.family = self.model.config.model_type

    def prompt(self, messages):
        """The token ids, and the forward pass's arguments for the images."""
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        pictures = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        if not pictures:
            return self.tokenizer.encode(text), {}
        if self.family.startswith("qwen"):  # Its processor cannot be built without torchvision.
            inputs = dict(self.images(pictures, return_tensors="pt"))
            first, *rest = text.split("<|image_pad|>")
            counts = (inputs["image_grid_thw"].prod(-1) // 4).tolist()
            text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
            return self.tokenizer.encode(text), inputs
        inputs = self._processor()(text=text, images=[pictures], return_tensors="pt")
        return inputs["input_ids"][0].tolist(), {name: inputs[name] for name in inputs if name.startswith("pixel")}

    def logprobs(self, token_ids, images):
        ids = torch.tensor(token_ids, dtype=torch.long)[None]
        kinds = (ids == self.model.config.image_token_id).long()
        if images and self.family.startswith("qwen"):
            images = {**images, "mm_token_type_ids": kinds}
        elif images and self.family == "gemma3":
            images = {**images, "token_type_ids": kinds}
        logits = self.model(input_ids=ids, use_cache=False, **images).logits[0, :-1]
        return torch.cat([torch.zeros(1), logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]])

    def _processor(self):
        if self.family != "gemma3":
            return transformers.Idefics3Processor(self.images, self.tokenizer, image_seq_len=4)
        names = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.tokenizer.name_or_path, extra_special_tokens=names)
        return transformers.Gemma3Processor(self.images, tokenizer, image_seq_length=9)


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}
