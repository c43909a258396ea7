"""The towers stay whole on attention, and only the language model is split."""

import functools

import pytest
from safetensors.torch import load_file

from census.case import LIMIT, PLACEMENTS
from census.multimodal import MODELS
from support.checkpoints import difference, write_multimodal
from support.engines import Split, read_metrics
from support.images import add_processor, question, unsplit_answer

pytestmark = pytest.mark.model

ENGINE = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(family):
        folder = write_multimodal(family, tmp_path_factory.mktemp(family), **MODELS[family])
        add_processor(family, folder)
        return folder

    return write


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("family", ["qwen3_5_moe", "llama4"])
def test_the_answer_about_an_image_is_the_unsplit_models(checkpoint, family, placement):
    model, asked = checkpoint(family), question(family, seed=0)
    with Split(model, PLACEMENTS[placement], **ENGINE) as split:
        (answer,) = split.answer([asked])
        on_first_shard = read_metrics(split.host)["afd_parameter_bytes"][0]

    error, same_tokens = difference([answer], [unsplit_answer(model, asked, answer[1])])
    assert error < LIMIT and same_tokens
    other_image = unsplit_answer(model, question(family, seed=1), answer[1])
    assert difference([answer], [other_image])[0] > 100 * LIMIT

    if placement == "default":
        tensors = load_file(model / "model.safetensors").items()
        in_blocks = [
            tensor.nbytes
            for name, tensor in tensors
            if "language_model" in name and (".mlp." in name or ".feed_forward." in name)
        ]
        assert on_first_shard == sum(in_blocks)
