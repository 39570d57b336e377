"""Each loader, against a tiny random-weight model of its architecture."""

import json

import httpx
import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_file

import fedslide
from fedslide import InputError
from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.extraction.runtimes import TorchRuntime
from fedslide.common.encoders import loading, text
from fedslide.common.encoders.hub import fetch
from fedslide.common.encoders.loading import load_image_model
from fedslide.common.encoders.table import DEFAULT_TEXT_ENCODER, ENCODERS, find_encoder, text_side
from helpers import CPU
from slides import blob_slide

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGES = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "options"), [("midnight", {"use_swiglu_ffn": True, "image_size": 518}), ("phikon-v2", {"patch_size": 16})]
)
def test_dinov2_encoders_give_the_class_token(tmp_path, name, options):
    model = transformers.Dinov2Model(transformers.Dinov2Config(**TINY, **options)).eval()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_image_model(ENCODERS[name], tmp_path)(IMAGES), model(IMAGES).pooler_output)


def test_plips_two_towers_share_a_space(tmp_path, monkeypatch):
    vocabulary = {word: n for n, word in enumerate(["a</w>", "b</w>", "<|startoftext|>", "<|endoftext|>", "l"])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    words = {**TINY, "vocab_size": 5, "bos_token_id": 2, "eos_token_id": 3}
    model = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=words, vision_config=TINY, projection_dim=8)
    ).eval()
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(text, "fetch", lambda *_: tmp_path)
    expected = model(pixel_values=IMAGES, **tokenizer(["a b", "b"], padding=True, return_tensors="pt"))
    normalize = torch.nn.functional.normalize
    torch.testing.assert_close(normalize(load_image_model(ENCODERS["plip"], tmp_path)(IMAGES)), expected.image_embeds)
    torch.testing.assert_close(normalize(text.encode_sentences("plip", ["a b", "b"])), expected.text_embeds)


# The interface of TITAN's remote class, with its two traps: no post_init, and a buffer that is not saved.
TOY_TITAN = """
import torch
from transformers import PretrainedConfig, PreTrainedModel

class ToyConfig(PretrainedConfig):
    model_type = "toy_titan"

class Inner:
    def __call__(self, texts):
        return torch.tensor([len(text) for text in texts])

class Tokenizer:
    tokenizer = Inner()

    def __call__(self, texts):
        return self.tokenizer.batch_encode_plus(texts)

class Toy(PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.text_encoder = torch.nn.Embedding(9, 3)
        self.text_encoder.tokenizer = Tokenizer()
        self.register_buffer("mask", torch.tensor([1.0, 0, 1]), persistent=False)

    def return_conch(self):
        return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()), None

    def encode_text(self, ids, normalize=False):
        return self.text_encoder(ids) * self.mask
"""


def test_titan_is_built_from_its_config_and_then_filled(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(TOY_TITAN)
    config = {"model_type": "toy_titan", "auto_map": {"AutoConfig": "toy.ToyConfig", "AutoModel": "toy.Toy"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"text_encoder.weight": torch.arange(27.0).view(9, 3)}, tmp_path / "model.safetensors")
    monkeypatch.setattr(text, "fetch", lambda *_: tmp_path)
    torch.testing.assert_close(load_image_model(ENCODERS["titan"], tmp_path)(IMAGES), IMAGES.mean((2, 3)))
    assert text.encode_sentences("titan", ["ab"]).tolist() == [[6, 0, 8]]
    assert (text_side("titan", trusted=True), text_side("titan", trusted=False)) == ("titan", DEFAULT_TEXT_ENCODER)


SMALL = {"depth": 1, "num_heads": 2, "embed_dim": 24, "img_size": 224}
TIMM = {
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"init_values": 1e-5, "num_classes": 0, **SMALL}),
    "uni2-h": (
        "vit_giant_patch14_224",
        {
            "init_values": 1e-5,
            "mlp_ratio": 2.66667 * 2,
            "no_embed_class": True,
            "reg_tokens": 8,
            "num_classes": 0,
            **SMALL,
        },
    ),
    "virchow2": (
        "vit_huge_patch14_224",
        {
            "init_values": 1e-5,
            "mlp_ratio": 5.3375,
            "reg_tokens": 4,
            "global_pool": "",
            "num_classes": 0,
            **SMALL,
            "embed_dim": 32,
        },
    ),
}


@pytest.mark.parametrize("name", TIMM)
def test_timm_encoders(tmp_path, monkeypatch, name):
    timm = pytest.importorskip("timm")
    architecture, arguments = TIMM[name]
    swiglu = {} if name == "h-optimus-0" else {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    model = timm.create_model(architecture, **arguments, **swiglu).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    # UNI2-h's shape is given by its loader. The others' is in their config.
    config = {
        "architecture": architecture,
        "num_classes": 0,
        "pretrained_cfg": {},
        "model_args": {} if name == "uni2-h" else arguments,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    save = save_file if name == "virchow2" else torch.save
    save(model.state_dict(), tmp_path / ENCODERS[name].weights[0])
    monkeypatch.setattr(loading, "UNI2_SHAPE", loading.UNI2_SHAPE | SMALL)
    output = model(IMAGES)
    expected = torch.cat([output[:, 0], output[:, 5:].mean(1)], -1) if name == "virchow2" else output
    torch.testing.assert_close(load_image_model(ENCODERS[name], tmp_path)(IMAGES), expected)


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "timm", None)
    with pytest.raises(InputError, match="timm extra"):
        load_image_model(ENCODERS["virchow2"], tmp_path)


def test_a_local_folder_is_named_by_its_weights_not_its_path(tmp_path):
    folder = tmp_path / "ward-7-model"
    transformers.ViTModel(transformers.ViTConfig(**TINY, image_size=32, intermediate_size=8)).save_pretrained(folder)
    with pytest.raises(InputError, match="preprocessor_config"):
        find_encoder(str(folder))
    preparation = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(preparation))
    fedslide.extract(blob_slide(tmp_path / "a.svs"), tmp_path / "out", encoder=str(folder))
    spec = read_bag(tmp_path / "out" / "a.h5").spec
    assert (spec.encoder, spec.width, spec.input_size) == ("local", 16, 32)
    assert "ward" not in spec.model_dump_json()


def test_missing_weights_are_never_filled_in_at_random(tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(**TINY)).save_pretrained(tmp_path)
    transformers.Dinov2Config(**{**TINY, "num_hidden_layers": 2}).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="lacks weights"):
        load_image_model(ENCODERS["midnight"], tmp_path)


REFUSED = GatedRepoError("no", response=httpx.Response(403, request=httpx.Request("GET", "http://127.0.0.1")))


@pytest.mark.parametrize(
    ("error", "remedy"), [(REFUSED, "is gated. Accept its terms"), (OSError(), "hf download lab/model")]
)
def test_a_gated_or_unreachable_model_says_what_to_do(monkeypatch, error, remedy):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(InputError, match=remedy):
        fetch("lab/model", ["config.json"])


class Difference(torch.nn.Module):
    """With a large offset, bf16 loses the signal."""

    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, images):
        return torch.nn.functional.linear(images[:, 0, 0] + self.offset, torch.eye(224)) - self.offset


@pytest.mark.parametrize(("offset", "precision"), [(0, "bf16"), (100, "fp32")])
def test_reduced_precision_is_used_only_where_the_features_agree(offset, precision):
    runtime = TorchRuntime(Difference(offset), CPU, torch.bfloat16)
    for _ in range(3):
        assert torch.cosine_similarity(runtime(IMAGES), IMAGES[:, 0, 0]).min() >= 0.999
    assert runtime.precision == precision
