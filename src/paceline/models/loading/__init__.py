"""From a checkpoint's files to the matrices that one rank holds."""
