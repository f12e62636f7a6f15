select 1 as id where public.released()
