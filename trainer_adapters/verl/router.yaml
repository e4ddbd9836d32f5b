router_class: trainer_adapters.verl.router.GroupRouter
