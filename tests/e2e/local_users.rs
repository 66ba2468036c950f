//! What other users of the machine, and web pages in the operator's browser, cannot do.
