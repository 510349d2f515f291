# A reranker whose score is the logit of yes less that of no.
recipe: generative_reranker
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: arithmetic/searches.jsonl
split_dataset_ratio: 0.2
output_dir: runs/generative_reranker

loss_type: listwise_reranker # or pointwise_reranker
system: Find the answer. # the instruction before each query
global_batch_size: 4 # queries, each with its documents
train_iters: 8
lr: 1e-4
logging_steps: 1
