"""What a pipeline is: its checked document, how operators are declared, and the batches that pass between them."""
