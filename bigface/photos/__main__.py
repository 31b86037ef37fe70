"""Download the built-in networks into a folder, for BIGFACE_MODELS on machines that cannot reach Hugging Face."""

import argparse
import sys
from pathlib import Path

from bigface.photos.weights import SFACE, YUNET, WeightsError

parser = argparse.ArgumentParser("python -m bigface.photos", description=__doc__)
parser.add_argument("output_directory", metavar="folder", type=Path, help="Files that are already there are verified.")
output_directory = parser.parse_args().output_directory
try:
    print(YUNET.download_to(output_directory), SFACE.download_to(output_directory), sep="\n")
except WeightsError as error:
    sys.exit(str(error))
