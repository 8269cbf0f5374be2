"""Translates an ImageFolder and its transforms into a graph, where that gives what torchvision would."""

from feedline.plugin._torchvision.recipe import Recipe, native_recipe

__all__ = ["Recipe", "native_recipe"]
