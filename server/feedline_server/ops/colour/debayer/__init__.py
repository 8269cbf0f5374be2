"""debayer and experimental.debayer

A row of the sensor has green and one other colour, its `own`. The `opposite` colour lies in the rows above and below.
"""
