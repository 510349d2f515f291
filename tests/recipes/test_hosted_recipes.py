"""The other files' comparisons with TRL, sentence-transformers and plain PPO, on transformers' own layers."""

import pytest

from tests.device import test_paging
from tests.recipes import test_embedding, test_gkd, test_ppo, test_preference, test_pretrain, test_reranker
from tests.support import parity
from tests.support.harness import layout, train
from tests.support.references import LORA

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough
HYBRID = "qwen3_5_text"


@pytest.fixture
def hybrid(tiny_model):
    """It stands in for `tiny_model`, and gives the hybrid whatever is asked for."""
    return lambda *_, seed=0, **__: tiny_model(HYBRID, seed=seed)


@thorough
def test_pretrain_on_a_hybrid(tmp_path, hybrid):
    test_pretrain.test_pretraining_equals_transformers(tmp_path, hybrid, {})


@thorough
def test_dpo_with_adapters_off_as_the_reference(tmp_path, hybrid):
    test_preference.test_dpo_equals_trl(tmp_path, hybrid, LORA | {"strict": True})


@thorough
def test_dpo_with_modules_that_are_trained_whole(tmp_path, hybrid):
    test_preference.test_dpo_equals_trl(tmp_path, hybrid, LORA | {"modules_to_save": ["norm", "lm_head"]})


def test_kto_against_a_frozen_reference_with_experts(tmp_path, tiny_model, hybrid):
    test_preference.test_kto_equals_trl(tmp_path, hybrid, tiny_model("gpt_oss"), {})


@thorough
@pytest.mark.parametrize("settings", [layout(tp=2, pp=2, sequence_parallel=True), LORA], ids=["tp2-pp2", "lora"])
def test_rm_on_a_hybrid(tmp_path, hybrid, settings):
    test_preference.test_reward_model_equals_trl(tmp_path, hybrid, settings)


@thorough
def test_embedding_on_a_hybrid(tmp_path, tiny_model):
    tied = tiny_model(HYBRID, tie_word_embeddings=True)  # the reference loads every weight into a bare decoder
    test_embedding.test_embedding_equals_sentence_transformers(tmp_path, lambda **_: tied, test_embedding.MILD)


@thorough
def test_reranker_on_a_hybrid(tmp_path, hybrid):
    test_reranker.test_reranker_equals_sentence_transformers(tmp_path, hybrid, test_reranker.LISTWISE)


@thorough
def test_generative_reranker_on_a_hybrid(tmp_path, hybrid):
    test_reranker.test_generative_reranker_equals_sentence_transformers(tmp_path, hybrid, {})


@thorough
@pytest.mark.parametrize(("student", "teacher", "lmbda"), [(HYBRID, "qwen3", 1), ("qwen3", HYBRID, 0)])
def test_gkd_between_hosted_and_hand_written_layers(tmp_path, tiny_model, student, teacher, lmbda):
    settings = dict(recipe="gkd", lmbda=lmbda, seq_kd=not lmbda, offload_teacher_model=True)
    trace = train(tmp_path, tiny_model(student), True, teacher_model=tiny_model(teacher), **settings)
    parity.assert_matches(trace, test_gkd.trl_loss)


@thorough
def test_ppo_with_paging(tmp_path, hybrid):
    test_ppo.test_ppo_equals_a_plain_implementation(tmp_path, hybrid, {})


@thorough
def test_grpo_with_a_frozen_reward_model(tmp_path, hybrid):
    reward_model = train(tmp_path / "rm", hybrid(seed=1), recipe="rm", train_iters=1).checkpoint
    settings = dict(recipe="grpo", reward_weights=[0, 1])
    test_ppo.test_the_teacher_role_serves_a_model_from_the_rm_recipe(tmp_path, hybrid, reward_model, settings)


@thorough
@pytest.mark.parametrize("settings", [dict(sleep_level=1), dict(sleep_level=2, tuner_type="lora")], ids=str)
def test_paging_on_a_hybrid(tmp_path, hybrid, settings):
    test_paging.test_parts_not_in_use_leave_the_device_and_the_result_is_unchanged(tmp_path, hybrid, settings)
