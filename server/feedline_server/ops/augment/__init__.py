"""One round of RandAugment, TrivialAugment or AutoAugment as one operator, with an operation code for each sample.

No graph names it: engine/compile/switches.py puts it in place of a round's branches. On either device each operation
keeps the arithmetic of the operators that it stands for.
"""
