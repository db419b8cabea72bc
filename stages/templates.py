"""Import one entry of `templates`, which replaces prepare, align and extract for data without photos."""

from pathlib import Path

from faceveil.pipeline import import_templates, load_params, run_stage


def main(name: str) -> None:
    params = load_params()
    source = params.add_attributes(params.templates[name])
    index, templates = import_templates(source, params.split, allow_missing_attributes=True)
    index.save(Path(f"data/index/{name}.json"))
    templates.save(f"data/templates/{source.backbone}/{name}.h5", force=True)


if __name__ == "__main__":
    run_stage(main)
