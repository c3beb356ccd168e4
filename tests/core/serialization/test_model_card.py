from deixis_core.serialization.model_card import ModelCard, get_public_name


def test_card_lists_classes_base_model_sample_size_threshold_and_terms():
    base = ModelCard(sources=("facebook/dinov3-vitl16",), classes=("dog",), terms=("COCO's labels are CC BY 4.0.",))
    initial = ModelCard(base_model="deixis-base", classes=("red/blue `cell`\n# x\x1b",)).inherit_from(base)
    scores = {"ap50": 80.0, "threshold": 0.52, "class/red/blue/recall": 90.0}
    card = ModelCard(scores=scores, initial_scores={"ap50": 10.0}, validation_images=39).inherit_from(initial)
    markdown = card.to_markdown("grounder", threshold=0.12)
    for expected in (
        "Fine-tuned from `deixis-base`",
        "`dog`, `red/blue 'cell' # x`",
        "at least 0.12",
        "validation images: 39",
        "`ap50`: 80 (was 10)",
        "`red/blue`: recall 90",
        "DINOv3 License",
        "COCO's labels are CC BY 4.0.",
    ):
        assert expected in markdown
    assert "0.52" not in markdown


def test_public_name_hides_local_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "customer/siglip").mkdir(parents=True)
    assert [get_public_name(source) for source in ("customer/siglip", str(tmp_path / "a"), "acme/b")] == [
        "siglip",
        "a",
        "acme/b",
    ]
