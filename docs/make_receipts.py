"""Draws receipts.png from a finished quickstart: `uv run python docs/make_receipts.py PROJECT`."""

import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ton_pipeline.answers.completion import read_completion
from ton_pipeline.data.examples import image_path
from ton_pipeline.project import Project
from ton_pipeline.results.warehouse.query import query

FILE = Path(__file__).with_name("receipts.png")
# The first easy test example that the model skipped, and the first hard one on which it thought.
EXAMPLES = """
SELECT image_hash, question, completion, completion_tokens
FROM final_predictions JOIN examples USING (experiment, example_id, split)
WHERE experiment = 'quickstart' AND split = 'test' AND mode = 'auto' AND skipped = (difficulty = 'easy')
QUALIFY row_number() OVER (PARTITION BY difficulty ORDER BY example_id) = 1 ORDER BY difficulty
"""
PANEL, SIDE, MARGIN = 620, 256, 24


def draw(project: Project) -> Image.Image:
    page = Image.new("RGB", (2 * PANEL, SIDE + 2 * MARGIN), "#f3f4f6")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(24)
    for place, (image, question, text, tokens) in enumerate(query(project, EXAMPLES).rows):
        left, completion = place * PANEL + MARGIN, read_completion(text)
        page.paste(Image.open(image_path(project, image)), (left, MARGIN))
        thought = "(no thought)" if completion.skipped else str(completion.thought).replace(". ", ".\n")
        lines = [
            (0, question, "#111827"),
            (48, thought, "#6b7280" if completion.skipped else "#1d4ed8"),
            (170, f"Answer: {completion.answer}", "#111827"),
            (222, f"{'Skipped' if completion.skipped else 'Thought'}: {tokens} tokens", "#047857"),
        ]
        for top, line, colour in lines:
            pen.multiline_text((left + SIDE + MARGIN, MARGIN + top), line, colour, font, spacing=8)
    return page


if __name__ == "__main__":
    draw(Project(Path(sys.argv[1]))).save(FILE, optimize=True)
