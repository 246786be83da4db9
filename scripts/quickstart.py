"""Start a pool on MiniLM, a pretrained sentence encoder, and rank some answers to a question by meaning."""

import importlib.util
from pathlib import Path

import click
import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from trtpool import Pool, PoolClient, PoolError
from trtpool.config import load_config

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
ANSWERS = [
    "Preheat the oven, then bake the loaf for forty minutes.",
    "The night train to Vienna leaves from platform nine.",
    "Kittens need small meals of meat several times a day.",
    "Batching keeps a graphics card busy, so inference speeds up.",
]


def tokenize(tokenizer: Tokenizer, text: str) -> dict[str, list[list[int]]]:
    tokens = tokenizer.encode(text)
    return {
        "input_ids": [tokens.ids],
        "attention_mask": [tokens.attention_mask],
        "token_type_ids": [tokens.type_ids],
    }


def embed(client: PoolClient, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """A unit vector for each text. Each is a job of its own length; the pool pads and batches them."""
    results = client.map(tokenize(tokenizer, text) for text in texts)
    vectors = np.stack([result["last_hidden_state"][0].mean(axis=0) for result in results])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@click.command(help=__doc__)
@click.argument("question", default="What should I feed my young cat?")
def main(question: str) -> None:
    folder = CONFIGS / "minilm"
    files = ["onnx/model.onnx", "tokenizer.json"]
    snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files, local_dir=folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()

    config = load_config(CONFIGS / "text.yaml")
    if not importlib.util.find_spec("pycuda"):
        # A pool refuses to ignore a GPU unless it is told to.
        config = config.model_copy(update={"devices": "cpu"})
    try:
        with Pool(config) as pool, pool.client() as client:
            backend = client.models()["minilm"].backend
            asked, *answers = embed(client, tokenizer, [question, *ANSWERS])
    except PoolError as error:
        raise click.ClickException(str(error)) from None

    click.echo(f"\n{question}  (MiniLM on {backend})")
    for score, answer in sorted(zip(np.dot(answers, asked), ANSWERS, strict=True), reverse=True):
        click.echo(f"  {score:5.2f}  {answer}")


if __name__ == "__main__":
    main()
