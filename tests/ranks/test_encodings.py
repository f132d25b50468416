"""A corpus in another encoding, through a real run."""

TEXT = "朝早く起きて、川に沿って駅まで歩きました。\n" * 40


def test_a_corpus_gives_the_loss_of_its_utf8_twin_and_a_note(single, tmp_path):
    losses, notes = {}, {}
    for encoding in ("utf-8", "shift_jis", "gbk"):
        path = tmp_path / f"{encoding}.txt"
        path.write_text(TEXT, encoding)
        result = single.benchmark(
            "model=nanogpt", f"data={path}", "compile=none", "steps=1", "accuracy=false"
        )
        losses[encoding] = result.eager.losses
        notes[encoding] = [note.rpartition(" ")[2] for note in result.notes if "was read as" in note]
    assert losses["shift_jis"] == losses["gbk"] == losses["utf-8"] != []
    assert notes == {"utf-8": [], "shift_jis": ["Shift-JIS"], "gbk": ["GBK"]}
