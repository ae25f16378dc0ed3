"""After a refusal in mid-run, the run goes on from a checkpoint to the weights of an unbroken one."""

from functools import partial

import pytest

import lowtide
from tests.integrations import rescues
from tests.integrations.rescues import BUDGET, refusal_of, trainer_of
from tests.integrations.runs import assert_same_on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("changes", [{}, {"save_steps": 3}, {"save_only_model": True, "save_steps": 3}])
def test_a_trainer_resumes_from_the_middle_of_an_accumulation(tmp_path, changes):
    rescues.assert_trainer_resumes(str(tmp_path), 14, 3, **changes)


def test_a_trainer_resumes_at_the_start_of_an_epoch_after_an_evaluation(tmp_path, monkeypatch):
    real, seen = rescues.trainer_of, []

    def trainer_of(*given, **changes):
        trainer = real(*given, eval_strategy="no", **changes)
        trainer.train_dataset, trainer.eval_dataset, trainer.args.eval_strategy = (
            rescues.rows(8),
            rescues.rows(2),
            "epoch",
        )
        trainer.model.register_forward_pre_hook(partial(lengthen, trainer), with_kwargs=True)
        return trainer

    def lengthen(trainer, model, args, kwargs):
        is_long = model.training and trainer.state.global_step == 2 and trainer.accelerator.sync_gradients
        seen.append(is_long)
        return args, {key: each.repeat(1, 64 if is_long else 1) for key, each in kwargs.items()}

    monkeypatch.setattr(rescues, "trainer_of", trainer_of)
    rescues.assert_trainer_resumes(str(tmp_path), 99, 2, save_steps=2, max_steps=3)
    assert sum(seen) == 3


@pytest.mark.parametrize(("long_at", "updates", "workers"), [((0, 3), 1, 0), ((1, 1), 2, 0), ((1, 2), 3, 1)])
def test_lightning_resumes_at_its_place_in_a_shuffled_epoch(tmp_path, long_at, updates, workers):
    rescues.assert_lightning_resumes(str(tmp_path), long_at, updates, workers)


def test_lightning_resumes_a_loader_that_has_its_own_generator(tmp_path):
    rescues.assert_lightning_resumes(str(tmp_path), (1, 3), 3, own_generator=True)


def test_both_resume_under_ddp(tmp_path):
    assert_same_on_two_ranks(rescues.__name__, str(tmp_path))


def test_nothing_is_written_if_saving_is_turned_off(tmp_path):
    lowtide.attach(trainer := trainer_of(str(tmp_path), 4, save_strategy="no"), **BUDGET)
    assert "1 update. No checkpoint was written, since saving is turned off" in refusal_of(trainer.train)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_no_half_checkpoint_and_the_refusal_is_still_raised(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    lowtide.attach(trainer := trainer_of(str(tmp_path), 4), **BUDGET)
    monkeypatch.setattr(trainer, "_save_optimizer_and_scheduler", fail)
    assert "could not be written ([Errno 28] No space" in refusal_of(trainer.train)
    assert not list(tmp_path.iterdir())
