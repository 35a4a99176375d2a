"""The plain, versioned record that a pickle holds, and the reader of older pickles."""
