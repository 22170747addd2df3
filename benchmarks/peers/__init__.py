"""The tools that TableVault is compared with. Each runs in an environment of its own."""
