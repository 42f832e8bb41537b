from stages import stage


@stage(reads=["prompt_ids"], writes=["response_ids"], needs="sampling")
def sample_alike(batch, context):
    seeds = batch["sample_id"]
    return {"response_ids": context.model.generate(batch["prompt_ids"], seeds, context.config.sampling).response_ids}


@stage(reads=["score"], writes=["shaped"])
def shape(batch, context):
    return {"shaped": batch["score"] * 2}
