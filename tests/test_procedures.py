"""The operator's procedures in docs/how-to, run as they are written."""

import csv
import json
import re
import shlex
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest

import faceveil
from faceveil.core.arrays import l2_normalize
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from faceveil.extraction.alignment.cropping import LANDMARK_TEMPLATE, warp_to_template
from faceveil.extraction.backbones.catalogue import find_backbone
from faceveil.io.template_labels import load_labelled_templates
from tests.conftest import ROOT, SYNTHETIC_BACKBONE_PATH
from tests.pages import read_code_blocks
from tests.populations import generate_population

HOW_TO = ROOT / "docs/how-to"


def read_sections(name):
    return dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (HOW_TO / name).read_text("utf-8")))


def run_section(cli, text, variables):
    """Run the code blocks of `text` in order, with the global `variables`. Return each faceveil command's stdout."""
    outputs = []
    for language, code in re.findall(r"(?s)```(sh|python)\n(.*?)```", text):
        if language == "python":
            exec(code, variables)
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            if program == "shred":
                Path(arguments[-1]).unlink()
                continue
            status, output, error = cli(*arguments)
            assert (program, status) == ("faceveil", 0), output + error
            outputs.append(output)
    return outputs


@pytest.fixture(scope="module")
def store():
    return generate_population(70, 70, 2, noise=0.3, mean=2)


@pytest.fixture(scope="module")
def head(store):
    return faceveil.fit(store, method="leace")


@pytest.fixture
def run_recipe(cli, store, head, tmp_path, monkeypatch):
    """A function that runs a section of vector-stores.md. It returns the recipe's variables and the expected rows."""
    monkeypatch.chdir(tmp_path)
    head.save("head.onnx")
    protected = head.transform(store.embeddings)

    def run(heading):
        variables = {"probe": protected[6]}
        run_section(cli, read_sections("vector-stores.md")[heading], variables)
        return variables, protected

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Local mode performs exact")
def test_qdrant_recipe(run_recipe, store):
    qdrant_client = pytest.importorskip("qdrant_client")
    models, ids = qdrant_client.models, 7 + 3 * np.arange(len(store))
    with closing(qdrant_client.QdrantClient(path="qdrant")) as client:
        client.create_collection("faces", models.VectorParams(size=store.width, distance=models.Distance.COSINE))
        payloads = [
            {"user_id": name, "gender": gender}
            for name, gender in zip(store.identity.tolist(), store.gender.tolist(), strict=True)
        ]
        client.upsert("faces", models.Batch(ids=ids.tolist(), vectors=store.embeddings.tolist(), payloads=payloads))
    variables, protected = run_recipe("Qdrant")
    with closing(variables["client"]) as client:
        points = client.scroll("protected", limit=len(store) + 1, with_vectors=True)[0]
    assert [(point.id, point.payload) for point in points] == [
        (point_id, {"user_id": name}) for point_id, name in zip(ids, store.identity, strict=True)
    ]
    np.testing.assert_allclose([point.vector for point in points], protected, atol=1e-5)
    assert [match.id for match in variables["matches"]] == ids[6:8].tolist()
    exported = load_labelled_templates("faces.jsonl")
    assert (exported.identity == store.identity).all() and (exported.gender == store.gender).all()


def test_faiss_recipe(run_recipe, store):
    faiss = pytest.importorskip("faiss")
    index = faiss.IndexFlatL2(store.width)
    index.add(store.embeddings)
    faiss.write_index(index, "faces.index")
    variables, protected = run_recipe("FAISS")
    np.testing.assert_allclose(faiss.read_index("protected.index").reconstruct_n(0, len(store)), protected, atol=1e-5)
    assert sorted(variables["matches"]) == [6, 7]


def test_sqlite_recipe(run_recipe, store):
    blobs = [row.astype("<f4").tobytes() for row in store.embeddings]
    with closing(sqlite3.connect("faces.db")) as database, database:
        database.execute("CREATE TABLE faces (id INTEGER PRIMARY KEY, user_id TEXT, embedding BLOB)")
        rows = [("new", None), *zip(store.identity.tolist(), blobs, strict=True)]
        database.executemany("INSERT INTO faces (user_id, embedding) VALUES (?, ?)", rows)
    assert all(blob in Path("faces.db").read_bytes() for blob in blobs[::20])
    protected = run_recipe("SQLite")[1]
    assert not any(blob in Path("faces.db").read_bytes() for blob in blobs[::20])
    with closing(sqlite3.connect("faces.db")) as database:
        empty, *stored = (blob for (blob,) in database.execute("SELECT embedding FROM faces ORDER BY id"))
    assert empty is None
    np.testing.assert_allclose([np.frombuffer(blob, "<f4") for blob in stored], protected, atol=1e-5)
    assert (faceveil.Templates.load("faces.npz").identity == store.identity).all()


def test_documented_landmarks_are_those_of_the_alignment():
    rows = re.findall(r"(?m)^\| [\w ]+ \| ([\d.]+) \| ([\d.]+) \|", (HOW_TO / "other-languages.md").read_text("utf-8"))
    assert np.array(rows, float).tolist() == LANDMARK_TEMPLATE.tolist()


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed.")
@pytest.mark.parametrize("preprocessing", [{}, {"channels": "bgr", "mean": 120, "deviation": 130}])
def test_javascript_input_gives_the_template_of_faceveil(sample, preprocessing, tmp_path):
    photo = cv2.imread(str(min(sample.rglob("*.jpg"))))[..., ::-1]
    height, width = photo.shape[:2]
    # A rotated and scaled face whose crop extends beyond the photo, with landmarks that no similarity fits exactly.
    noise = np.random.default_rng(0).normal(0, 2, (5, 2))
    landmarks = (LANDMARK_TEMPLATE - 56) @ [[1.1, 0.3], [-0.3, 1.1]] + (width / 2, 60) + noise
    backbone = find_backbone(SYNTHETIC_BACKBONE_PATH).model_copy(update=preprocessing)
    embedding = backbone.embed(warp_to_template(np.ascontiguousarray(photo), landmarks)[None])
    head = faceveil.Head.affine(np.random.default_rng(1).standard_normal((embedding.shape[1], 32)), np.zeros(32))
    faceveil.fuse(head, SYNTHETIC_BACKBONE_PATH, tmp_path / "private.onnx", **preprocessing)
    description = faceveil.inspect(tmp_path / "private.onnx")
    (source,) = read_code_blocks(HOW_TO / "other-languages.md", "js")
    arguments = json.dumps([photo.ravel().tolist(), width, height, landmarks.tolist(), description["backbone"]])
    script = f"{source}\nconsole.log(JSON.stringify([...buildInput(...{arguments})]));"
    output = subprocess.run(["node"], input=script, capture_output=True, text=True, check=True, timeout=60).stdout
    session = onnxruntime.InferenceSession(tmp_path / "private.onnx")
    values = np.array(json.loads(output), np.float32).reshape(1, 3, 112, 112)
    (template,) = session.run(None, {session.get_inputs()[0].name: values})[0]
    assert template @ head.transform(embedding)[0] > 0.999


@pytest.mark.slow
@pytest.mark.usefixtures("kernel_attackers_only")
def test_operator_audits_protects_enrols_searches_and_renews(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SYNTHETIC_BACKBONE_PATH, "backbone.onnx")
    write_synthetic_dataset(tmp_path / "enrolled", 236, 2, seed=5)
    write_synthetic_dataset(tmp_path / "new", 2, 8, seed=6)
    templates = faceveil.embed(tmp_path / "enrolled", "backbone.onnx")
    for name, column, values in (("export", "embedding", templates.embeddings), ("labels", "gender", templates.gender)):
        with Path(f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("user_id", column), *zip(templates.identity, values.tolist(), strict=True)])
    write_synthetic_dataset(tmp_path / "public", 200, 1, seed=7)
    faceveil.embed(tmp_path / "public", "backbone.onnx", output="public.npz")
    photos, embeddings = sorted(Path("new").rglob("*.jpg")), faceveil.embed("new", "backbone.onnx").embeddings
    # A search misses some mated probes, so the probe is the subject's most similar further sample.
    probe_index = 2 + np.argmax(l2_normalize(embeddings[2:8]) @ embeddings[:2].sum(axis=0))
    for name, index in {"first": 0, "second": 1, "door": probe_index, "non-mated": 8}.items():
        shutil.copy(photos[index], f"{name}.jpg")

    outputs = {heading: run_section(cli, text, {}) for heading, text in read_sections("operate.md").items()}

    assert not Path("export.csv").exists()
    # Positive control: the unprotected store is far above the limit that the deployed store has met.
    assert json.loads(outputs["Audit the store"][0])["attributes"]["gender"]["strongest"] > 0.85
    verification, search = map(json.loads, outputs["Verify and search"])
    renewed_search = json.loads(outputs["Renew the key"][-1])
    assert verification["match"] and search["gallery_size"] == templates.person_count + 1
    assert search["matches"][0][0]["identity"] == "u9001"
    assert search["matches"][0][0]["score"] == pytest.approx(verification["score"], abs=1e-5)
    assert renewed_search["threshold"] == search["threshold"]
    assert renewed_search["matches"][0][0] == pytest.approx(search["matches"][0][0], abs=1e-4)
    status, output, _ = cli("search", "renewed.onnx", "non-mated.jpg", "renewed.csv", "--backbone", "backbone.onnx")
    assert status == 0 and "Probe 1: no match" in output
    # The old store is of no use with the new key.
    assert cli("search", "renewed.onnx", "door.jpg", "store.csv", "--backbone", "backbone.onnx")[0] == 2
