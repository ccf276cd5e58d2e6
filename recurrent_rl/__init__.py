"""Tools that work on forks and on finished runs. No training script imports them."""

SCRIPTS = ["ppo_lstm", "ppo_lstm_masked", "ppo_lstm_wholeseq", "dqn_lstm_episodic"]
