"""Runs in ONNX Runtime's environment: times the job in one JSON file, and writes another."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

_WARM_UP_TEXTS = 16


def fuse(source: str, destination: str, precision: str) -> None:
    """Its own optimiser finds attention and the norms, which loading a graph may not."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, model_type="bert", opt_level=0).save_model_to_file(destination)
    if precision == "int8":
        options = {"DefaultTensorType": 1}  # float, for the fused ops whose types are not inferred
        # Without the reduced range, its products overflow on x86 without VNNI.
        quantize_dynamic(
            destination, destination, per_channel=True, reduce_range=True, extra_options=options
        )


def time_job(job_file: str, result_file: str) -> None:
    job = json.loads(Path(job_file).read_text())
    tokenizer = Tokenizer.from_file(job["tokenizer"])
    tokenizer.no_padding()
    tokenizer.enable_truncation(job["most_tokens"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["intra_threads"]
    session = onnxruntime.InferenceSession(job["file"], options, ["CPUExecutionProvider"])
    pool, size = ThreadPoolExecutor(job["callers"]), job["batch_size"]

    def embed_batch(batch: list[list[int]]) -> np.ndarray:
        ids, mask = np.zeros((2, len(batch), max(map(len, batch))), np.int64)
        for row, each in enumerate(batch):
            ids[row, : len(each)], mask[row, : len(each)] = each, 1
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (mask[:, None].astype(np.float32) @ session.run(None, feed)[0])[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(texts: list[str]) -> tuple[np.ndarray, int]:
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        batches = [[ids[i] for i in order[at : at + size]] for at in range(0, len(ids), size)]
        vectors = (pool.map if job["callers"] > 1 else map)(embed_batch, batches)
        return np.concatenate(list(vectors))[np.argsort(order)], sum(map(len, ids))

    embed([text for call in job["calls"] for text in call][:_WARM_UP_TEXTS])
    start = time.perf_counter()
    results = [embed(call) for call in job["calls"]]
    seconds = time.perf_counter() - start
    vectors = [vector for each, _ in results for vector in each.tolist()]
    result = {"seconds": seconds, "tokens": sum(n for _, n in results), "vectors": vectors}
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    onnxruntime.disable_telemetry_events()
    {"fuse": fuse, "time": time_job}[sys.argv[1]](*sys.argv[2:])
