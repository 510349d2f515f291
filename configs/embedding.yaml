# A text embedding model for sentence-transformers, trained with InfoNCE.
recipe: embedding
model: HuggingFaceTB/SmolLM2-135M
dataset: arithmetic/searches.jsonl
split_dataset_ratio: 0.2
output_dir: runs/embedding

loss_type: infonce # or, for rows with a label, cosine_similarity or contrastive
infonce_temperature: 0.1
global_batch_size: 8 # queries; each is also contrasted with the others' documents
train_iters: 8
lr: 1e-4
logging_steps: 1
