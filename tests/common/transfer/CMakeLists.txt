kvrelay_test(transfer DEPS kvrelay_transfer)
