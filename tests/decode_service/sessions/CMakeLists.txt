kvrelay_test(sessions DEPS kvrelay_cpu kvrelay_sessions)
