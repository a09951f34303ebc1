"""What was done to a row beyond taking its cells as they stand.

The summary of a dataset counts these. Their names are also part of a table's key, because an output that was stored
without them holds other examples.
"""

NOTES = {
    "options": "have their options lettered in the question",
    "accepted": "accept several answers",
    "class_names": "have a class number replaced by its name",
    "worked_solution": "have their answer taken from a worked solution",
    "rounded": "have a float's noise rounded from their answer",
    "times": "have a time as the spreadsheet shows it",
    "quotes": "have a stray quote kept as text",
    "system": "have their system turn put before the question",
    "pairs": "come from records with several questions",
    "gold_column": "take their answer from a column and not from the conversation",
    "instruction": "have an instruction on the reply's format taken from inside the question",
    "inline_images": "have their images in the messages or in base64",
    "markers": "had image markers other than <image>",
    "columns": "come from columns that were joined, or told apart by a symbol",
    "pixels": "have coordinates scaled to 0 to 1",
    "decimal": "keep a decimal point, though `decimal` is a comma",
    "split": "have their split from their file's name",
    "unusable": "hold an error value, a ditto mark or prose in place of a value",
}
