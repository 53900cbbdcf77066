"""What a back end needs in order to run kernels. Nothing here knows any op."""
