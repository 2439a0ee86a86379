"""Searches your documents by meaning: an embedder finds candidates, and a cross-encoder reranks them.

python examples/search_documents.py notes/ --query "When is the rent due?"
python examples/search_documents.py faq.csv --field answer     # asks for one query after another

It reads whatever `ksl.data.Corpus` reads, and skips other files with a message. Long documents are split
into overlapping passages. For each query, the cross-encoder reranks the 30 nearest passages by default.
"""

import argparse
import re
import sys
from pathlib import Path

import numpy as np

import keras_seqlab as ksl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("files", nargs="+", type=Path, help="files or folders: text, JSON Lines, CSV or TSV")
parser.add_argument("--query", action="append", help="may be repeated. By default, each line of the input")
parser.add_argument("--field", default="text", help="the key or the column that holds the text")
parser.add_argument("--lines", action="store_true", help="each line of a text file is a document")
parser.add_argument("--encoding", default="utf-8")
parser.add_argument(
    "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a Hub name or a folder"
)
parser.add_argument("--query-prompt", help="a prompt's name or text, such as 'query: ' for E5")
parser.add_argument("--passage-prompt", help="the same for passages, such as 'passage: '")
parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2", help="a cross-encoder")
parser.add_argument("--candidates", type=int, default=30, help="how many passages the reranker reads")
parser.add_argument("--top-k", type=int, default=3, help="how many results to print for a query")
args = parser.parse_args()
if min(args.candidates, args.top_k) < 1:
    parser.error("--candidates and --top-k must be at least 1")
sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack some of the texts' characters

# Documents
paths = []
for given in args.files:
    if not given.exists():
        sys.exit(f"There is no file or folder {given}.")
    found = sorted(given.rglob("*")) if given.is_dir() else [given]
    paths += [p for p in found if p.is_file() and not any(s[0] == "." for s in p.relative_to(given).parts)]

documents = {}  # by file name and number
for path in paths:
    try:
        corpus = list(
            ksl.data.Corpus(path, field=args.field, encoding=args.encoding, lines_are_documents=args.lines)
        )
    except (OSError, ValueError) as error:
        print(f"Skipped {path}. {error}", file=sys.stderr)
        continue
    for number, sentences in enumerate(corpus, 1):
        # Chinese and Japanese have no space between sentences.
        text = re.sub("(?<=[\u3000-\u9fff\uff00-\uffef])\n", "", "\n".join(sentences))
        documents[f"{path}, document {number}"] = text.replace("\n", " ")
if not documents:
    sys.exit("There is no document to search.")

# Models
tokenizer = ksl.data.Tokenizer.from_pretrained(args.model)
embedder = ksl.models.BertEmbedder.from_pretrained(args.model)
reranker_tokenizer = ksl.data.Tokenizer.from_pretrained(args.reranker)
reranker = ksl.models.BertClassifier.from_pretrained(args.reranker)

# The embedder would cut a long document, so it gets overlapping passages, with room left for a prompt.
size = min(embedder.max_length // 2, 128)
passages, owners = [], []
for (where, text), pieces in zip(documents.items(), tokenizer.tokenize(documents.values()), strict=True):
    starts = [0, *pieces.offsets[1:, 0], len(text)]
    for first in range(0, max(len(pieces) - size // 4, 1), size - size // 4):
        passages.append(text[starts[first] : starts[min(first + size, len(starts) - 1)]].strip())
        owners.append(where)


def embed(texts: list[str], prompt: str | None) -> np.ndarray:
    vectors = embedder.embed(texts, tokenizer, prompt=prompt)
    return vectors if embedder.similarity == "dot" else vectors / np.linalg.norm(vectors, axis=1)[:, None]


# Search
index = embed(passages, args.passage_prompt)
print(f"{len(documents):,} documents in {len(passages):,} passages.", flush=True)
if not args.query:
    print("Type a query on each line.", flush=True)

for query in filter(None, map(str.strip, args.query or sys.stdin)):
    similarities = index @ embed([query], args.query_prompt)[0]
    nearest = np.argsort(-similarities)[: max(args.candidates, args.top_k)]
    candidates = [passages[place] for place in nearest]
    print(f"\n{query}")
    for match in reranker.rank(query, candidates, reranker_tokenizer, top_k=args.top_k, truncate=True):
        print(f"{match.score:7.2f}  {owners[nearest[match.index]]}: {match.text}", flush=True)
