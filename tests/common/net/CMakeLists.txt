kvrelay_test(net DEPS kvrelay_net)
