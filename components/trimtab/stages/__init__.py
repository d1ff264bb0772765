"""The pipeline's stages. Each reads its inputs, calls the library and writes its outputs."""
