"""Stands in for the kit's journal and shared runs until the kit has them."""

import rivers_integration_kit as kit

if not hasattr(kit.Ledger, "log_of"):
    _written, _failed = kit.Ledger.written, kit.Ledger.failed
    kit.Ledger.log_of = lambda self, name: self.log
    kit.Ledger.written = lambda *args, changed=True, edited=False, **more: _written(*args, **more)
    kit.Ledger.failed = lambda *args, changed=True, edited=False, **more: _failed(*args, **more)
if not hasattr(kit, "shared_steps"):
    kit.shared_steps = lambda outputs, run, **options: kit.asset_per_output(outputs, lambda _: run, **options)
