# A reranker that scores a query and a document with a new score head.
recipe: reranker
model: HuggingFaceTB/SmolLM2-135M
dataset: arithmetic/searches.jsonl
split_dataset_ratio: 0.2
output_dir: runs/reranker

loss_type: listwise_reranker # or pointwise_reranker
system: Find the answer. # the instruction before each query
global_batch_size: 8 # queries, each with its documents
train_iters: 8
lr: 1e-4
logging_steps: 1
