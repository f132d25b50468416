"""batch_size=auto, and the note on a step that is too small."""

from dataclasses import replace

import pytest
from planning import H100, plan

from distbench.common.units import format_size
from distbench.config.compose import load_config
from distbench.plan.batch_size import plan_as_asked
from distbench.results.health import too_small_a_step

LONG = "model=llama size=tiny seq_len=2048 model.config.max_position_embeddings=2048"
WIDE = f"{LONG} model.config.vocab_size=16000 model.config.hidden_size=256"


def auto(hardware):
    return plan_as_asked(load_config([*WIDE.split(), "batch_size=auto"]), hardware, 8)


def test_the_batch_grows_until_it_loads_the_device():
    found = auto(H100)
    rows = found.config["batch_size"]
    small, half, double = (plan(f"{WIDE} batch_size={size}") for size in (1, rows // 2, 2 * rows))
    assert found.tokens_per_s >= 1.05 * half.tokens_per_s
    assert double.fits and double.tokens_per_s < 1.05 * found.tokens_per_s
    assert [note.split(":")[0] for note in found.notes] == [f"batch_size=auto chose {rows}"]
    assert [note.endswith("batch_size=auto loads it") for note in small.notes] == [True]


def test_the_batch_stops_where_memory_does():
    card = replace(H100, memory="2GiB")
    found = auto(card)
    double = plan(f"{WIDE} batch_size={2 * found.config['batch_size']}", card)
    assert found.reserved_memory_bytes <= 0.9 * card.usable_bytes < double.reserved_memory_bytes


def test_the_batch_stops_where_the_text_does(tmp_path):
    (text := tmp_path / "book.txt").write_text(
        "word " * 300
    )  # a step of 8 x 4 x 32 bytes, and not twice that
    keys = ["model=llama", "size=tiny", "batch_size=auto", f"data={text}"]
    assert plan_as_asked(load_config(keys), H100, 8).notes[0].endswith("chose 4: the text is too short for 8")


def test_a_model_that_does_not_fit_gets_one_row_and_says_so():
    found = auto(replace(H100, memory="100MiB"))
    assert (found.config["batch_size"], found.fits) == (1, False)
    assert "may not fit" in found.notes[0]


@pytest.mark.parametrize(
    ("step_ms", "mfu", "memory_share", "noted"),
    [
        (12, 0.0015, 0.01, True),
        (12, None, 0.01, True),
        (12, 0.35, 0.01, False),
        (900, None, 0.01, False),
        (900, 0.02, 0.8, False),  # no larger batch would fit
    ],
)
def test_a_small_step_is_noted(step_ms, mfu, memory_share, noted):
    assert bool(too_small_a_step(step_ms, mfu, memory_share)) == noted


def test_a_run_records_the_number_that_it_chose(pair):
    result = pair.benchmark("model=llama", "seq_len=128", "batch_size=auto", "compile=none", "accuracy=false")
    rows = result.config["batch_size"]
    assert rows > 2 and result.chosen == ["batch_size"]
    assert result.eager.tokens_per_step == 2 * rows * 128
    assert result.notes[0].startswith(f"batch_size=auto chose {rows}: ")


def test_a_vision_language_model_on_text_is_sized_without_images(tmp_path):
    (text := tmp_path / "book.txt").write_text("word " * 300)
    keys = ["model=qwen3_vl_8b", "size=tiny", "batch_size=auto", f"data={text}"]
    found = plan_as_asked(load_config(keys), replace(H100, memory="1MiB"), 8)
    assert f"the plan needs {format_size(found.reserved_memory_bytes)}," in found.notes[0]


def test_rows_of_text_need_no_room_for_an_image(tmp_path):
    (text := tmp_path / "book.txt").write_text("word " * 12)  # a step of 8 x 1 x 4 bytes, and not twice that
    keys = ["model=qwen3_vl_8b", "size=tiny", "seq_len=4", "batch_size=auto", f"data={text}"]
    assert plan_as_asked(load_config(keys), H100, 8).notes[0].endswith("chose 1: the text is too short for 2")
