"""R's mice with its default methods. `Rscript` must be on the path, with the package installed."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

SCRIPT = """
suppressMessages(library(mice))
arguments <- commandArgs(TRUE)
sizes <- as.integer(arguments[2:5])  # columns, rows, tables, completions
labels <- as.integer(arguments[-(1:5)])
tables <- array(readBin(arguments[1], "double", prod(sizes[1:3])), sizes[1:3])
out <- file(arguments[1], "wb")
seconds <- 0
for (k in seq_len(sizes[3])) {
    table <- as.data.frame(t(tables[, , k]))
    table[is.na(table)] <- NA
    table[labels] <- lapply(table[labels], factor)
    spent <- system.time(fit <- mice(table, m = sizes[4], printFlag = FALSE, seed = k), FALSE)
    seconds <- seconds + sum(spent[1:2])
    for (filled in complete(fit, "all")) {
        filled[labels] <- lapply(filled[labels], function(x) as.numeric(as.character(x)))
        writeBin(as.vector(t(as.matrix(filled))), out)
    }
}
close(out)
cat(seconds)
"""


def sample(tables, labels, n_samples):
    """Return (tables, n_samples, rows, columns) completions, and mice's own CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        script, data = Path(folder, "impute.R"), Path(folder, "tables")
        script.write_text(SCRIPT)
        tables.tofile(data)
        numbers = [*tables.shape[::-1], n_samples, *np.add(labels, 1)]
        command = ["Rscript", script, data, *map(str, numbers)]
        seconds = subprocess.run(command, check=True, capture_output=True).stdout
        return np.fromfile(data).reshape(len(tables), n_samples, *tables.shape[1:]), float(seconds)
