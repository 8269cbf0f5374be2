"""Fine-tune a Hugging Face image classifier on DIR/train and DIR/val, which hold a folder of images for each class.

python examples/finetune_huggingface.py DIR --model facebook/dinov2-small
torchrun --nproc-per-node 2 examples/finetune_huggingface.py DIR --service URL    # workers need --allow-code
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder
from transformers import AutoImageProcessor, AutoModelForImageClassification, TrainingArguments, set_seed

import feedline
from feedline.plugin.huggingface import Trainer  # in place of transformers' own


def accuracy(result: Any) -> dict[str, float]:
    return {"accuracy": (result.predictions.argmax(axis=1) == result.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name on the Hub, or a folder")
    parser.add_argument("--service", help="a Feedline service's address; without it, a private one is started")
    parser.add_argument("--output", default="finetuned", help="the folder for checkpoints and the final model")
    parser.add_argument("--resume", action="store_true", help="go on from the latest checkpoint")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--size", type=int, default=224, help="the images' side, in pixels")
    options = parser.parse_args()

    processor = AutoImageProcessor.from_pretrained(options.model)
    finish = [transforms.ToTensor(), transforms.Normalize(processor.image_mean, processor.image_std)]
    augment = [transforms.RandomResizedCrop(options.size), transforms.RandomHorizontalFlip()]
    centre = [transforms.Resize(options.size * 8 // 7), transforms.CenterCrop(options.size)]
    train = ImageFolder(options.folder.resolve() / "train", transforms.Compose(augment + finish))
    val = ImageFolder(options.folder.resolve() / "val", transforms.Compose(centre + finish))
    if val.classes != train.classes:
        parser.error("train and val must have the same class folders, or their labels would differ")

    set_seed(0)  # for the new head
    model = AutoModelForImageClassification.from_pretrained(
        options.model,
        id2label=dict(enumerate(train.classes)),
        label2id=train.class_to_idx,
        ignore_mismatched_sizes=True,
    )
    arguments = TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=train,
        eval_dataset=val,
        processing_class=processor,
        compute_metrics=accuracy,
        service=options.service,
    )
    trainer.train(resume_from_checkpoint=options.resume or None)
    trainer.save_model()


if __name__ == "__main__":
    try:
        main()
    except feedline.FeedlineError as error:
        raise SystemExit(str(error)) from None
