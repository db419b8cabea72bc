"""The commands of docs/how-to/postgres.md, run against a PostgreSQL server with pgvector."""

import csv
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np

import faceveil
from faceveil.datasets.synthetic.dataset import write_synthetic_dataset
from tests.conftest import ROOT, SYNTHETIC_BACKBONE_PATH

SUBJECT_COUNT, SAMPLES_PER_SUBJECT, NEIGHBOUR_COUNT = 120, 3, 3
GALLERY_SIZE, PROBE_COUNT, DIMENSION, MIN_RECALL = 10_000, 1_000, 128, 0.999
PAGE_TEXT = (ROOT / "docs/how-to/postgres.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", PAGE_TEXT))


def run_command(*command, script):
    process = subprocess.run(command, input=script, capture_output=True, text=True, check=False, timeout=100)
    assert process.returncode == 0, process.stdout + process.stderr
    return list(csv.reader(process.stdout.splitlines()))


def run_section(heading, remaining_headings):
    remaining_headings.remove(heading)
    (script,) = re.findall(r"(?s)```sh\n(.*?)```", SECTIONS[heading])
    # The leakage of so small a store varies too much for the limit that `fit` enforces.
    script = script.replace("faceveil fit ", "faceveil fit --allow-leakage ")
    return run_command("bash", "-euo", "pipefail", "-c", script, script="")


def run_query(sql):
    return run_command("psql", "--quiet", "--tuples-only", "--csv", "-v", "ON_ERROR_STOP=1", script=sql)


def load_protected_rows():
    rows = run_query("SELECT id, protected FROM faces WHERE protected IS NOT NULL ORDER BY id")
    return [int(row[0]) for row in rows], np.array([json.loads(row[1]) for row in rows], np.float32)


def query_nearest_neighbours():
    """Return the ids of each row's nearest neighbours, with shape (rows, NEIGHBOUR_COUNT)."""
    sql = f"""SELECT a.id, b.id FROM faces a, LATERAL (
        SELECT id, protected <=> a.protected AS distance FROM faces WHERE id != a.id ORDER BY 2 LIMIT {NEIGHBOUR_COUNT}
    ) b WHERE a.protected IS NOT NULL ORDER BY a.id, b.distance"""
    return np.array(run_query(sql), np.int64)[:, 1].reshape(-1, NEIGHBOUR_COUNT)


def count_vectors_on_disk(vectors):
    """Return how many of every 20th vector have their first 8 values in the cluster's table or index files."""
    run_query("CHECKPOINT")
    content = b"".join(file.read_bytes() for file in Path(os.environ["FACEVEIL_TEST_CLUSTER"]).glob("base/*/*"))
    return sum(row[:8].tobytes() in content for row in vectors[::20])


def test_recipe_protects_searches_erases_and_renews_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_synthetic_dataset(tmp_path / "drawn", SUBJECT_COUNT, SAMPLES_PER_SUBJECT, seed=3)
    templates = faceveil.embed(tmp_path / "drawn/images", SYNTHETIC_BACKBONE_PATH)
    Path("labels.csv").write_text(Path("drawn/labels.csv").read_text().replace("identity", "user_id"))
    # Ids that a float would round, in rows that are out of order, and a subject that has no template yet.
    ids = 2**60 + 7 * np.arange(len(templates))
    rows = [
        f"({row_id}, '{name}', '{vector}')"
        for row_id, name, vector in zip(ids, templates.identity, templates.embeddings.tolist(), strict=True)
    ]
    run_query(f"""CREATE EXTENSION IF NOT EXISTS vector; DROP TABLE IF EXISTS faces;
        CREATE TABLE faces (id bigint PRIMARY KEY, user_id text, embedding vector({templates.width}));
        INSERT INTO faces VALUES (1, 'new', NULL), {", ".join(reversed(rows))}; ANALYZE faces""")
    np.save("probe.npy", templates.embeddings[0])
    remaining_headings = [heading for heading, text in SECTIONS.items() if "```sh" in text]

    for heading in ("Export", "Fit and protect", "Load"):
        run_section(heading, remaining_headings)
    protected = faceveil.protect("head.onnx", templates.embeddings).embeddings
    scores = protected @ protected.T
    nearest = ids[np.argsort(-(scores - 2 * np.eye(len(ids))), axis=1)[:, :NEIGHBOUR_COUNT]]
    assert load_protected_rows()[0] == ids.tolist()
    np.testing.assert_allclose(load_protected_rows()[1], protected, atol=1e-5)
    np.testing.assert_array_equal(query_nearest_neighbours(), nearest)

    threshold = faceveil.Head.load("head.onnx").record["held_out"]["threshold_at_far"]["0.01"]
    _, *matches = run_section("Set the threshold", remaining_headings)
    assert [int(row[0]) for row in matches] == [
        ids[index] for index in np.argsort(-scores[0])[:5] if scores[0, index] >= threshold
    ]
    assert [row[1] for row in matches[:2]] == [templates.identity[0]] * 2

    assert count_vectors_on_disk(templates.embeddings) == len(templates.embeddings[::20])
    run_section("Get rid of the old vectors", remaining_headings)
    assert count_vectors_on_disk(templates.embeddings) == 0

    old_vectors = load_protected_rows()[1]
    run_section("Change the key", remaining_headings)
    renewed_ids, renewed = load_protected_rows()
    assert (renewed_ids, run_query("SELECT count(*) FROM faces")) == (ids.tolist(), [[str(len(ids) + 1)]])
    assert np.abs((renewed * old_vectors).sum(axis=1)).mean() < 0.5
    assert count_vectors_on_disk(old_vectors) == 0
    np.testing.assert_allclose(renewed, faceveil.protect("new.onnx", templates.embeddings).embeddings, atol=1e-4)
    np.testing.assert_allclose(renewed @ renewed.T, scores, atol=1e-4)
    np.testing.assert_array_equal(query_nearest_neighbours(), nearest)
    assert remaining_headings == []


def measure_recall(probes, expected_ids):
    """Return the fraction of `probes` for which the recipe's search statement returns the expected id."""
    (statement,) = re.findall(r"(?s)<<'SQL'\n(.*?)\nSQL", SECTIONS["Set the threshold"])
    searches = (
        f"\\set probe '{probe}'\n\\echo probe,{index}\n{statement}\n" for index, probe in enumerate(probes.tolist())
    )
    returned_ids = []
    for row in run_query("\\set threshold -1\n" + "".join(searches)):
        if row[0] == "probe":
            returned_ids.append(set())
        else:
            returned_ids[-1].add(int(row[0]))
    return np.mean([expected in returned for expected, returned in zip(expected_ids, returned_ids, strict=True)])


def test_search_recall_against_exact_search(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    gallery = rng.standard_normal((GALLERY_SIZE, DIMENSION)).round(4)
    # Mated cosine similarities of about 0.55, as between two samples of a face.
    probes = (gallery[:PROBE_COUNT] + 1.5 * rng.standard_normal((PROBE_COUNT, DIMENSION))).round(4)
    expected_ids = (probes @ gallery.T / np.linalg.norm(gallery, axis=1)).argmax(axis=1)
    with Path("protected.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "embedding"), *enumerate(gallery.tolist())])
    run_query(f"""CREATE EXTENSION IF NOT EXISTS vector; DROP TABLE IF EXISTS faces;
        CREATE TABLE faces (id bigint PRIMARY KEY, user_id text, embedding vector);
        INSERT INTO faces (id) SELECT generate_series(0, {GALLERY_SIZE - 1})""")
    run_section(next(heading for heading in SECTIONS if heading.startswith("Load")), list(SECTIONS))
    run_query("ANALYZE faces")
    assert measure_recall(probes, expected_ids) >= MIN_RECALL

    # Positive control: the same measurement detects the matches that an HNSW index loses at its default settings.
    run_query("CREATE INDEX ON faces USING hnsw (protected vector_cosine_ops)")
    assert measure_recall(probes, expected_ids) < MIN_RECALL
