"""Images and videos in rows. Until a row is tokenised, each is a short tag in the text of its message.

`media.py` has the tags, and what each stands for. `images.py` and `video.py` decode the files. `vision.py` asks the
model's own processor for the tokens and the pixels of each. `placing.py` finds them in a row's tokens, and `ahead.py`
decodes the next ones while the model computes.
"""
