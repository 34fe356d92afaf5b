"""Ways to guess a paragraph: ParaScopes, baselines and controls, behind one interface."""
